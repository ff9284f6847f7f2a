"""The experts' matrix products, on rows that are in equal groups (`ends` is None) or packed."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from quadroute.runtime.memory import empty

Spans = list[tuple[int, slice]]  # experts, each with its rows

_MAX_GROUPS = 1023  # of PyTorch's grouped kernel
_KEPT_SHAPES = 96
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
    spans = [(expert, span) for expert, span in _spans(ends) if span.stop > span.start]
    multiple = _row_multiple(rows, spans, outer)

    def product(expert: int, span: slice) -> None:
        left = rows[span]
        if (padded := _padded(left, multiple)) is left:
            torch.mm(left, matrices[expert], out=result[span])
        else:
            result[span] = torch.mm(padded, matrices[expert], out=result.new_empty(len(padded), outer))[
                : len(left)
            ]

    for expert, span in spans:
        product(expert, span)
    return result


def _correlate(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    (rows, inner), outer = left.shape, right.shape[1]
    if ends is not None and _can_group(left, experts, inner, outer):
        return grouped_mm(left.T, right, offs=ends)
    result, each = empty(left, experts, inner, outer), rows // experts
    if ends is None:
        return torch.bmm(left.view(experts, each, inner).mT, right.view(experts, each, outer), out=result)
    spans = _spans(ends)
    multiple = _row_multiple(left, spans, outer)

    def product(expert: int, span: slice) -> None:
        torch.mm(_padded(left[span], multiple).T, _padded(right[span], multiple), out=result[expert])

    for expert, span in spans:
        product(expert, span)
    return result


def _spans(ends: Tensor) -> Spans:
    stops = ends.tolist()
    return list(enumerate(map(slice, [0, *stops], stops)))


def _sizes(spans: Spans) -> list[int]:
    return [span.stop - span.start for _, span in spans] or [0]


def _row_multiple(rows: Tensor, spans: Spans, outer: int) -> int:
    """On a CPU each new shape of a 16-bit product compiles a kernel, which outlasts a small product.

    Only so many kernels are kept, so loads that vary widely are rounded up.
    """
    sizes = _sizes(spans)
    recompiles = rows.is_cpu and rows.itemsize == 2 and max(sizes) - min(sizes) > _KEPT_SHAPES
    return _ROW_MULTIPLE if recompiles and min(sizes) * rows.shape[1] * outer < _SMALL_PRODUCT else 1


def _padded(rows: Tensor, multiple: int) -> Tensor:
    count = rows.shape[0]
    return pad(rows, (0, 0, 0, -count % multiple)) if count % multiple and count > 2 * multiple else rows


_traced_multiply = torch.library.custom_op("quadroute::multiply", _multiply, mutates_args=())
_traced_correlate = torch.library.custom_op("quadroute::correlate", _correlate, mutates_args=())
_traced_multiply.register_fake(lambda rows, matrices, _: rows.new_empty(rows.shape[0], matrices.shape[2]))
_traced_correlate.register_fake(
    lambda left, right, _, experts: left.new_empty(experts, left.shape[1], right.shape[1])
)
