"""The row operators in plain PyTorch, for any device. None of them makes the host wait."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad, silu


def number_rows(experts: Tensor, num_experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    flat, labels = experts.flatten(), torch.arange(num_experts + 1, device=experts.device)
    queue, order = flat.where(flat >= 0, num_experts).clamp(max=num_experts).sort(stable=True)
    bounds = torch.searchsorted(queue, labels)
    ahead = torch.arange(len(flat), device=flat.device) - bounds[queue]
    starts, count = (labels * capacity, num_experts * capacity) if capacity else (bounds, len(flat))
    # A router that breaks its promised capacity must not write past its expert's rows.
    rows = (starts[queue] + ahead).where((queue < num_experts) & (ahead < (capacity or count)), -1)
    slots = order.new_full((count + 1,), -1).scatter(0, rows + 1, order)[1:]
    places = torch.empty_like(rows).scatter(0, order, rows).view(experts.shape)
    return slots.int(), places.int(), (starts[:-1] + bounds.diff()).int()


def gather_rows(x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    return _take(x, slots // places.shape[1])


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    return _take(rows, places).sum(1, dtype=rows.dtype)


def activate(hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool) -> Tensor:
    active = _nonlinearity(hidden, gated) * _take(weights.reshape(-1, 1), slots)
    return active.to(hidden.dtype).masked_fill_(slots[:, None] < 0, 0)


def activate_backward(
    gradient: Tensor, hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    flow = (gradient * _take(weights.reshape(-1, 1), slots)).to(hidden.dtype)
    if gated:
        gate, up = hidden.tensor_split(2, 1)
        by_hidden = torch.cat([torch.ops.aten.silu_backward(flow * up, gate), flow * silu(gate)], 1)
    else:
        by_hidden = torch.ops.aten.gelu_backward(flow, hidden, approximate="tanh")
    by_rows = (gradient.to(weights.dtype) * _nonlinearity(hidden, gated)).sum(1, dtype=weights.dtype)
    by_weights = weights.new_zeros(weights.numel() + 1).scatter(0, slots.long() + 1, by_rows)[1:]
    return by_hidden.masked_fill_(slots[:, None] < 0, 0), by_weights.view(weights.shape).clone()


def _nonlinearity(hidden: Tensor, gated: bool) -> Tensor:
    if not gated:
        return gelu(hidden, approximate="tanh")
    gate, up = hidden.tensor_split(2, 1)
    return silu(gate) * up


def _take(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, with zeros at -1."""
    return pad(rows, (0, 0, 0, 1))[index]
