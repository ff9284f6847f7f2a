"""The experts' matrix products, on rows that are in equal blocks or packed."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from quadroute._compat import cpu_multiplies_bfloat16
from quadroute.runtime.operators import define_operator

_MAX_GROUPS = 1023  # of PyTorch's grouped kernel
_EMULATED = (torch.float16,) if cpu_multiplies_bfloat16() else (torch.float16, torch.bfloat16)


def multiply(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    """Each expert's (n, a) rows times its (a, b) matrix. With no `ends`, all have equally many rows."""
    count, each = len(matrices), rows.shape[0] // len(matrices)
    if ends is None and not is_emulated(rows):
        return torch.bmm(rows.unflatten(0, (count, each)), matrices).flatten(0, 1)
    if ends is None:  # One expert at a time, so that no wide copy of them all is made.
        ends = torch.arange(1, count + 1, device=rows.device) * each
    return multiply_packed(rows, matrices, ends)


@define_operator(shapes=lambda rows, each, _: rows.new_empty(rows.shape[0], each.shape[2]), host_waits=True)
def multiply_packed(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last end give zeros."""
    if _can_group(rows, *matrices.shape) and (matrices.is_contiguous() or matrices.mT.is_contiguous()):
        result = grouped_mm(rows.contiguous(), matrices, offs=ends)
    else:
        result = rows.new_empty(len(rows), matrices.shape[2])
        for expert, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            if start < stop:
                _product(rows[start:stop], matrices[expert], out=result[start:stop])
    if not rows.is_cpu:
        return result.masked_fill_(torch.arange(len(rows), device=rows.device)[:, None] >= ends[-1], 0)
    result[ends[-1] :] = 0
    return result


@define_operator(shapes=lambda a, b, ends: a.new_empty(len(ends), a.shape[1], b.shape[1]), host_waits=True)
def correlate_packed(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Each expert's `left.T @ right`: the gradient of its matrix."""
    shape = len(ends), left.shape[1], right.shape[1]
    if _can_group(left, *shape):
        return grouped_mm(left.contiguous().T, right.contiguous(), offs=ends)
    result, stops = left.new_empty(shape), ends.tolist()
    for a, b, out in zip(left.T.tensor_split(stops, 1), right.tensor_split(stops), result, strict=False):
        _product(a, b, out=out)
    return result


def _product(left: Tensor, right: Tensor, *, out: Tensor) -> Tensor:
    if not is_emulated(out):
        return torch.mm(left, right, out=out)
    wide = torch.empty_like(out, dtype=torch.float32)  # Given `out`, autocast leaves a product alone.
    return out.copy_(torch.mm(left.float(), right.float(), out=wide))


def is_emulated(rows: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether their type, or `dtype`, has 16 bits on a CPU that multiplies many times faster in float32."""
    return rows.is_cpu and (dtype or rows.dtype) in _EMULATED


def _can_group(rows: Tensor, experts: int, inner: int, outer: int) -> bool:
    """Whether PyTorch's grouped product takes these rows. On a GPU it does not make the host wait."""
    if not (len(rows) and experts <= _MAX_GROUPS and inner % 8 == 0 and outer % 8 == 0):
        return False
    if rows.is_cuda:
        return rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)
    return rows.is_cpu and rows.dtype != torch.float64 and not is_emulated(rows)


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _multiply_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    rows, matrices, ends = ctx.saved_tensors
    by_rows = multiply_packed(gradient, matrices.mT, ends) if ctx.needs_input_grad[0] else None
    return by_rows, correlate_packed(rows, gradient, ends) if ctx.needs_input_grad[1] else None, None


def _correlate_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return multiply_packed(right, gradient.mT, ends), multiply_packed(left, gradient, ends), None


multiply_packed.register_autograd(_multiply_gradients, setup_context=_save_inputs)
correlate_packed.register_autograd(_correlate_gradients, setup_context=_save_inputs)
