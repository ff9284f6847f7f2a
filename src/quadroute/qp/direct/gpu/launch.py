"""Launch the Triton kernels. Nothing here waits for the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from quadroute.qp.direct.gpu.solve_triton import adjoint_kernel, check_kernel, solve_kernel
from quadroute.qp.direct.gpu.tableau_triton import PADDING
from quadroute.qp.outcome import METHODS, Outcome, empty_tensors
from quadroute.qp.precision import ASYMMETRY, EPSILON, FLAT, SINGLE_EPSILON
from quadroute.qp.problem.quadratic import scale_of
from quadroute.qp.problem.settings import Settings
from quadroute.qp.status import NOT_CONVEX, NOT_FINITE, NOT_SYMMETRIC
from quadroute.runtime.blocks_triton import power_of_two

# One warp to a program, so that no reduction needs shared memory.
_BLOCK_NUMBERS, _MAX_PROGRAMS, _SCRATCH_BYTES = 128, 4096, 2**29
_MAX_CHECKED_WIDTH = 64
_MIN_SINGLE_WIDTH = 16
_SINGLE_FLAT = 1e-5


def solve_on_device(A: Tensor, b: Tensor, settings: Settings) -> Outcome[Tensor]:
    """There is no start: building a tableau on a given face costs as much as finding that face."""
    with _on(b):
        (A, verdicts), b, size = _checked(A, settings), b.contiguous(), b.shape[1]
        outcome = empty_tensors(b, size, int(settings.simplex))
        outcome.misfit.zero_()
        outcome.method.fill_(METHODS.index("triton"))
        # float32 is enough for most float32 problems. What it cannot certify is done again in float64.
        tries_single = settings.single and size >= _MIN_SINGLE_WIDTH
        if tries_single:
            _launch(A, b, verdicts, outcome, settings, torch.float32, retry=False)
        _launch(A, b, verdicts, outcome, settings, torch.float64, retry=tries_single)
    return outcome


def adjoint_on_device(A: Tensor, settings: Settings, x: Tensor, g: Tensor) -> Tensor:
    (count, size), u = x.shape, x.new_empty(x.shape)
    with _on(x):
        programs, scratch, layout = _layout(x, torch.float64, size + 2)
        adjoint_kernel[(programs,)](
            A.contiguous(), x.contiguous(), g.contiguous(), scratch, u, count, count // len(A), size,
            FLAT=FLAT, SIMPLEX=settings.simplex, **layout,
        )  # fmt: skip
    return u


def _on(tensor: Tensor) -> AbstractContextManager[Any]:
    """Triton launches on the current device, not on its arguments'."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def _width(size: int) -> int:
    return max(2, power_of_two(size))


def _layout(rows: Tensor, dtype: torch.dtype, terms: int) -> tuple[int, Tensor, dict[str, int]]:
    """The number of programs, their scratch memory, and the kernel's block sizes."""
    count, width = len(rows), _width(rows.shape[1])
    problems, capacity = min(16, max(1, _BLOCK_NUMBERS // width)), terms + width - rows.shape[1]
    numbers = problems * capacity * (width + PADDING.value)
    programs = min(-(-count // problems), _MAX_PROGRAMS, _SCRATCH_BYTES // (numbers * dtype.itemsize))
    layout = {"PROBLEMS": problems, "WIDTH": width, "CAPACITY": capacity, "num_warps": 1}
    return programs, rows.new_empty(programs * numbers, dtype=dtype), layout


def _launch(
    A: Tensor,
    b: Tensor,
    verdicts: Tensor,
    outcome: Outcome[Tensor],
    settings: Settings,
    dtype: torch.dtype,
    *,
    retry: bool,
) -> None:
    (count, size), is_single = b.shape, dtype == torch.float32
    programs, scratch, layout = _layout(b, dtype, size + _width(size) + 8)
    # A certificate computed in float32 is itself uncertain, so it must pass with room to spare.
    tol = 0.4 * settings.tol if is_single else settings.tol * (1 - SINGLE_EPSILON)
    aim = tol if settings.single else min(tol, 1e-12)
    budget, rounds = min(settings.pivot_limit(size), 20 * size + 100), 3 if is_single else 12
    solve_kernel[(programs,)](
        A, b, verdicts, scratch, *outcome[:4], outcome.pivots, outcome.matvecs, outcome.status,
        count, count // len(A), size, budget, rounds, aim, tol,
        EPSILON=SINGLE_EPSILON if is_single else EPSILON, FLAT=_SINGLE_FLAT if is_single else FLAT,
        SIMPLEX=settings.simplex, RETRY=retry, **layout,
    )  # fmt: skip


def _checked(matrix: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """A symmetric contiguous stack of A, and a status for each."""
    count, size, width = len(matrix), matrix.shape[2], _width(matrix.shape[2])
    slack = settings.slack * size
    if width > _MAX_CHECKED_WIDTH:
        return _checked_by_torch(matrix, slack)
    A, verdicts = matrix.new_empty(matrix.shape), matrix.new_empty(count, dtype=torch.int32)
    problems, warps = min(32, max(1, 512 // width**2)), max(1, width**2 * matrix.itemsize // 8192)
    check_kernel[(-(-count // problems),)](
        matrix.contiguous(), A, verdicts, count, size, slack, PROBLEMS=problems, WIDTH=width, num_warps=warps
    )
    return A, verdicts


def _checked_by_torch(matrix: Tensor, slack: float) -> tuple[Tensor, Tensor]:
    """For matrices too large for one block of registers."""
    A = ((matrix + matrix.mT) * 0.5).contiguous()
    unit = 1 / scale_of(matrix.diagonal(dim1=1, dim2=2).double())
    units = unit[:, :, None] * unit[:, None]
    skew, shifted = ((matrix - matrix.mT) * units).abs().amax((1, 2)), A * units
    shifted.diagonal(dim1=1, dim2=2).add_(slack)
    verdicts = (torch.linalg.cholesky_ex(shifted).info != 0).int() * NOT_CONVEX
    verdicts.masked_fill_(skew > ASYMMETRY, NOT_SYMMETRIC)
    return A, verdicts.masked_fill_(~skew.isfinite(), NOT_FINITE)
