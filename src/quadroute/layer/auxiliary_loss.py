"""Train on a router's auxiliary loss from inside a layer that cannot return it."""

from typing import Any

import torch
from torch import Tensor


def carry_loss(weights: Tensor, loss: Tensor, factor: Tensor) -> Tensor:
    """`weights`, whose backward pass also runs as if `factor * loss` were part of the objective."""
    return _Carry.apply(weights, loss, factor.to(loss)) if loss.requires_grad else weights


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return weights.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, ctx.factor, None
