"""The experts' matrix products, on rows that are in equal groups (`ends` is None) or packed."""

from collections.abc import Callable, Iterable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from quadroute.runtime.memory import empty
from quadroute.runtime.team import team_for

_MAX_GROUPS = 1023  # of PyTorch's grouped kernel
_ROW_MULTIPLE = 16
_SMALL_PRODUCT = 2**29  # multiplications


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

    def product(expert: int, span: slice) -> None:
        left = rows[span]
        if padding := _padding(left, outer):
            result[span] = torch.mm(pad(left, (0, 0, 0, padding)), matrices[expert])[:-padding]
        else:
            torch.mm(left, matrices[expert], out=result[span])

    _for_each(product, [(expert, span) for expert, span in _spans(ends) if span.stop > span.start], rows)
    return result


def _correlate(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    (rows, inner), outer = left.shape, right.shape[1]
    if ends is not None and _can_group(left, experts, inner, outer):
        return grouped_mm(left.T, right, offs=ends)
    result, each = empty(left, experts, inner, outer), rows // experts
    if ends is None:
        return torch.bmm(left.view(experts, each, inner).mT, right.view(experts, each, outer), out=result)

    def product(expert: int, span: slice) -> None:
        first, second = left[span], right[span]
        if padding := _padding(first, outer):
            first, second = pad(first, (0, 0, 0, padding)), pad(second, (0, 0, 0, padding))
        torch.mm(first.T, second, out=result[expert])

    _for_each(product, list(_spans(ends)), left)
    return result


def _spans(ends: Tensor) -> Iterable[tuple[int, slice]]:
    """Each expert, and its rows."""
    stops = ends.tolist()
    return enumerate(map(slice, [0, *stops], stops))


def _padding(rows: Tensor, outer: int) -> int:
    """On a CPU every new shape of a 16-bit product compiles a kernel, which outlasts a small product."""
    count, inner = rows.shape
    recompiles = rows.is_cpu and rows.itemsize == 2 and count > 2 * _ROW_MULTIPLE
    return -count % _ROW_MULTIPLE if recompiles and count * inner * outer < _SMALL_PRODUCT else 0


def _for_each(product: Callable[[int, slice], None], spans: list[tuple[int, slice]], rows: Tensor) -> None:
    def run(start: int, stop: int) -> None:
        with torch.inference_mode(), torch.autocast(rows.device.type, enabled=False):
            for expert, span in spans[start:stop]:
                product(expert, span)

    # Whole products spread over threads better than parts of one do, if there are enough to go round.
    sizes = [span.stop - span.start for _, span in spans]
    if sizes and rows.is_cpu and 3 * torch.get_num_threads() * max(sizes) <= sum(sizes):
        team_for(run, len(spans))
    else:
        run(0, len(spans))


_traced_multiply = torch.library.custom_op("quadroute::multiply", _multiply, mutates_args=())
_traced_correlate = torch.library.custom_op("quadroute::correlate", _correlate, mutates_args=())
_traced_multiply.register_fake(lambda rows, matrices, _: rows.new_empty(rows.shape[0], matrices.shape[2]))
_traced_correlate.register_fake(
    lambda left, right, _, experts: left.new_empty(experts, left.shape[1], right.shape[1])
)
