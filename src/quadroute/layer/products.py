"""The experts' matrix products, on rows that are in equal groups (`ends` is None) or packed."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    """Each expert's (n, a) rows times its (a, b) matrix. Packed rows past the last end are left unset."""
    if ends is None:
        return torch.bmm(rows.unflatten(0, (len(matrices), -1)), matrices).flatten(0, 1)
    return (
        _packed_multiply(rows, matrices, ends)
        if torch.compiler.is_compiling()
        else _multiply(rows, matrices, ends)
    )


def correlate(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    """Each expert's `left.T @ right`: the gradient of its matrix."""
    if ends is None:
        return torch.bmm(left.unflatten(0, (experts, -1)).mT, right.unflatten(0, (experts, -1)))
    return (
        _packed_correlate(left, right, ends)
        if torch.compiler.is_compiling()
        else _correlate(left, right, ends)
    )


@cache
def _is_hopper_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def has_grouped_kernel(rows: Tensor, *widths: int) -> bool:
    """Whether PyTorch multiplies packed rows in one kernel, with no wait for the host."""
    aligned = all(width % 8 == 0 for width in widths)
    return rows.dtype == torch.bfloat16 and aligned and len(rows) > 0 and _is_hopper_or_later(rows.device)


def _groups(ends: Tensor) -> list[tuple[int, slice]]:
    stops = ends.tolist()
    return [(expert, slice(*span)) for expert, span in enumerate(zip([0, *stops], stops, strict=False))]


def _multiply(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if len(ends) < 1024 and has_grouped_kernel(rows, *matrices.shape[1:]):
        return grouped_mm(rows, matrices, offs=ends)
    result = rows.new_empty(len(rows), matrices.shape[2])
    for expert, span in _groups(ends):
        if span.stop > span.start:
            torch.mm(rows[span], matrices[expert], out=result[span])
    return result


def _correlate(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if len(ends) < 1024 and has_grouped_kernel(left, left.shape[1], right.shape[1]):
        return grouped_mm(left.T, right, offs=ends)
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    for expert, span in _groups(ends):
        torch.mm(left[span].T, right[span], out=result[expert])
    return result


_packed_multiply = torch.library.custom_op("quadroute::packed_multiply", _multiply, mutates_args=())
_packed_multiply.register_fake(lambda rows, matrices, ends: rows.new_empty(len(rows), matrices.shape[2]))
_packed_correlate = torch.library.custom_op("quadroute::packed_correlate", _correlate, mutates_args=())
_packed_correlate.register_fake(
    lambda left, right, ends: left.new_empty(len(ends), left.shape[1], right.shape[1])
)
