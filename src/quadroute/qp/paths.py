"""Choose the path that solves a flat batch."""

from typing import Any

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from quadroute.qp.direct import solve_direct
from quadroute.qp.feasibility import row_errors
from quadroute.qp.matrices import Operator, as_matrix
from quadroute.qp.matrix_free import solve_matrix_free
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.redundancy import without_redundant_rows
from quadroute.qp.status import OPTIMAL, UNBOUNDED, raise_on_failure
from quadroute.qp.wide import is_wide, solve_wide
from quadroute.runtime.operators import uses_triton

MAX_TRITON_SIZE = 256
# Up to these sizes a factorisation costs about as much as an easy CG run, and does not mind conditioning.
_AUTO_DENSE_SIZE, _AUTO_SPARSE_SIZE = 4_096, 1_024


def solve_flat(batch: Batch, settings: Settings) -> Outcome:
    """Arrays in give float64 arrays out, and tensors give tensors on their device."""
    on_torch = isinstance(batch.vector, Tensor)
    if not len(batch.vector):
        rows = settings.simplex if batch.B is None else batch.B.shape[1]
        outcome = Outcome.unsolved(0, batch.matrix.shape[-1], rows)
    elif on_torch and fits_triton(batch, settings):
        outcome = _solve_on_gpu(batch, settings)
    else:
        if batch.B is not None and batch.B.shape[1] == 1 and (batch.B == 1).all() and (batch.c == 1).all():
            batch, settings = batch._replace(B=None, c=None), settings._replace(simplex=True)
        relaxed = without_redundant_rows(batch, settings)
        outcome = _solve_by_method(relaxed, settings)
        if relaxed is not batch:
            outcome = _enforce_rows(batch, settings, outcome.map(_array))
    if settings.check:
        raise_on_failure(_array(outcome.counts[0]), outcome.residual, settings.tol)
    if on_torch:
        return outcome.on(batch.vector.device)
    return outcome.map(_array) if isinstance(outcome.x, Tensor) else outcome


def picks_direct(batch: Batch, method: str) -> bool:
    size = batch.matrix.shape[-1]
    if method != "auto":
        return method == "direct"
    if batch.is_dense:
        return size <= _AUTO_DENSE_SIZE
    return size <= _AUTO_SPARSE_SIZE and not isinstance(batch.matrix, Operator | LinearOperator)


def fits_triton(batch: Batch, settings: Settings) -> bool:
    is_small = batch.matrix.shape[-1] <= MAX_TRITON_SIZE and batch.is_dense
    return uses_triton(batch.vector.device) and is_small and batch.B is None and settings.method != "cg"


def on_host(batch: Batch) -> Batch:
    """Contiguous float64 arrays, as the kernel takes them."""
    matrix = _doubles(batch.matrix) if batch.is_dense else as_matrix(batch.matrix, batch.vector)
    return Batch(matrix, _doubles(batch.vector), _doubles(batch.B), _doubles(batch.c), _doubles(batch.start))


def _solve_by_method(batch: Batch, settings: Settings) -> Outcome:
    path = _solve_on_host if picks_direct(batch, settings.method) else solve_matrix_free
    if not is_wide(batch, settings):
        return path(batch, settings)
    host, count = on_host(batch), len(batch.vector)
    outcome = Outcome.empty(count, batch.matrix.shape[-1], int(settings.simplex))
    for p in range(count):
        one = host.part(p, p + 1)
        outcome.put([p], solve_wide(one, settings) or path(one, settings).map(_array))
    return outcome


def _enforce_rows(batch: Batch, settings: Settings, outcome: Outcome) -> Outcome:
    """An answer found without some rows stands if it meets them too. Otherwise they do count."""
    errors = row_errors(_doubles(batch.B), _doubles(batch.c), outcome.x)
    np.fmax(outcome.residual, errors, out=outcome.residual)
    for p in np.flatnonzero(~(errors <= settings.tol) | (outcome.counts[0] == UNBOUNDED)).tolist():
        again = _solve_by_method(batch.part(p, p + 1), settings).map(_array)
        again.counts[1:, 0] += outcome.counts[1:, p]
        outcome.put([p], again)
    return outcome


def _solve_on_host(batch: Batch, settings: Settings) -> Outcome:
    host = on_host(batch)
    outcome = solve_direct(host, settings)
    if settings.single and not settings.gram:
        # Rounding a singular A to float32 can open a false ray. CG stops at `tol`, before it follows one.
        for p in np.flatnonzero(outcome.counts[0] == UNBOUNDED).tolist():
            again = solve_matrix_free(host.part(p, p + 1), settings)
            outcome.put([p], again.map(_array))
    return outcome


def _solve_on_gpu(batch: Batch, settings: Settings) -> Outcome:
    """With `check`, which waits for the device in any case, the CPU takes what the kernel has left."""
    # Triton is installed with GPU builds of torch only.
    from quadroute.qp.gpu.launch import solve_on_device

    outcome = solve_on_device(batch, settings)
    codes = outcome.counts[0]
    if settings.check and len(left := ((codes > OPTIMAL) & (codes <= UNBOUNDED)).nonzero()[:, 0]):
        matrix = batch.matrix
        matrix = matrix if len(matrix) == 1 else matrix[left // (len(codes) // len(matrix))]
        rest = _solve_on_host(Batch(matrix, batch.vector[left], None, None, None), settings)
        outcome.put(
            left, Outcome._make(torch.as_tensor(a).to(like) for a, like in zip(rest, outcome, strict=True))
        )
    return outcome


def _array(value: Any) -> np.ndarray:
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _doubles(value: Any) -> Any:
    if isinstance(value, Tensor):
        # Tensor.numpy would pin a parameter's storage, which FSDP needs to resize.
        value = np.from_dlpack(value.detach().to("cpu", torch.float64))
    return None if value is None else np.ascontiguousarray(value)
