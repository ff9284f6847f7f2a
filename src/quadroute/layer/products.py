"""The experts' matrix products, on rows that are in equal groups (`ends` is None) or packed."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from quadroute.runtime.memory import empty
from quadroute.runtime.team import team_for

_MAX_GROUPS = 1023  # of PyTorch's grouped kernel


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    """Each expert's (n, a) rows times its (a, b) matrix. Packed rows past the last end are left unset."""
    return (_traced_multiply if torch.compiler.is_compiling() else _multiply)(rows, matrices, ends)


def correlate(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    """Each expert's `left.T @ right`: the gradient of its matrix."""
    return (_traced_correlate if torch.compiler.is_compiling() else _correlate)(left, right, ends, experts)


@cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _can_group(rows: Tensor, experts: int, *widths: int) -> bool:
    """Whether PyTorch multiplies packed rows in one kernel, with no wait for the host."""
    fits = rows.shape[0] > 0 and experts <= _MAX_GROUPS and all(width % 8 == 0 for width in widths)
    return rows.dtype == torch.bfloat16 and fits and _has_grouped_kernel(rows.device)


def _multiply(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    experts, inner, outer = matrices.shape
    if ends is not None and _can_group(rows, experts, inner, outer):
        return grouped_mm(rows, matrices, offs=ends)
    result, each = empty(rows, rows.shape[0], outer), rows.shape[0] // experts
    if ends is None:
        torch.bmm(rows.view(experts, each, inner), matrices, out=result.view(experts, each, outer))
        return result
    used, sizes = _groups(ends)
    lefts, outs = (values[: sum(sizes)].split(sizes) for values in (rows, result))
    _multiply_each(lefts, [matrices[expert] for expert in used], outs, sizes)
    return result


def _correlate(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    (rows, inner), outer = left.shape, right.shape[1]
    if ends is not None and _can_group(left, experts, inner, outer):
        return grouped_mm(left.T, right, offs=ends)
    result, each = empty(left, experts, inner, outer), rows // experts
    if ends is None:
        return torch.bmm(left.view(experts, each, inner).mT, right.view(experts, each, outer), out=result)
    sizes = _sizes(ends).tolist()
    _multiply_each(
        left.T[:, : sum(sizes)].split(sizes, 1), right[: sum(sizes)].split(sizes), result.unbind(), sizes
    )
    return result


def _groups(ends: Tensor) -> tuple[list[int], list[int]]:
    """The experts that have rows, and how many each has."""
    sizes = _sizes(ends)
    used = sizes.nonzero()[:, 0]
    return used.tolist(), sizes[used].tolist()


def _sizes(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1)).cpu()


def _multiply_each(
    lefts: Sequence[Tensor], rights: Sequence[Tensor], outs: Sequence[Tensor], sizes: list[int]
) -> None:
    def run(start: int, stop: int) -> None:
        with torch.inference_mode():
            for index in range(start, stop):
                torch.mm(lefts[index], rights[index], out=outs[index])

    # Whole products spread over threads better than parts of one do, if there are enough to go round.
    if sizes and outs[0].is_cpu and 3 * torch.get_num_threads() * max(sizes) <= sum(sizes):
        team_for(run, len(sizes))
    else:
        run(0, len(sizes))


_traced_multiply = torch.library.custom_op("quadroute::multiply", _multiply, mutates_args=())
_traced_correlate = torch.library.custom_op("quadroute::correlate", _correlate, mutates_args=())
_traced_multiply.register_fake(lambda rows, matrices, _: rows.new_empty(rows.shape[0], matrices.shape[2]))
_traced_correlate.register_fake(
    lambda left, right, _, experts: left.new_empty(experts, left.shape[1], right.shape[1])
)
