"""Move tokens to their experts' rows and back. Each move is the other's gradient."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from quadroute.layer.rows import gather_rows, number_rows, sum_rows


@dataclass(frozen=True)
class Layout:
    """Which row holds which pick. With a capacity every expert has that many rows, and `ends` is None."""

    slots: Tensor
    places: Tensor
    ends: Tensor | None

    @classmethod
    def of(cls, experts: Tensor, num_experts: int, capacity: int | None) -> "Layout":
        slots, places, ends = number_rows(experts, num_experts, capacity or 0)
        return cls(slots, places, None if capacity else ends)

    def dispatch(self, x: Tensor) -> Tensor:
        return _Move.apply(x, self.slots, self.places, True)

    def combine(self, rows: Tensor) -> Tensor:
        return _Move.apply(rows, self.slots, self.places, False)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, slots: Tensor, places: Tensor, outward: bool) -> Tensor:
        ctx.save_for_backward(slots, places)
        ctx.outward = outward
        return _move(values, slots, places, outward)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        slots, places = ctx.saved_tensors
        return _move(gradient, slots, places, not ctx.outward), None, None, None


def _move(values: Tensor, slots: Tensor, places: Tensor, outward: bool) -> Tensor:
    return gather_rows(values, slots, places) if outward else sum_rows(values, places)
