"""The output layer and its cross-entropy, a few rows at a time.

In a small model the logits are by far the largest tensor. Rows that stay in the cache make this step
several times faster on a CPU than writing all logits out and reading them back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CACHED_LOGITS = 1 << 19


def token_losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Each token's cross-entropy, in float32. `hidden` is (tokens, width); `weight` is (ids, width)."""
    losses = [
        functional.cross_entropy(functional.linear(rows, weight).float(), wanted, reduction="none")
        for rows, wanted in _chunks(hidden, weight, targets)
    ]
    return torch.cat(losses)


def mean_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The mean of `token_losses`, for training: each chunk's gradients are taken while it is in the cache."""
    return _MeanLoss.apply(hidden, weight, targets)


class _MeanLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
        weight_gradient, weight = torch.zeros_like(weight), weight.to(dtype)
        likelihoods, hidden_gradients = [], []
        for rows, wanted in _chunks(hidden.to(dtype), weight, targets[:, None]):
            errors = (rows @ weight.T).softmax(1, dtype=dtype)
            likelihoods.append(errors.gather(1, wanted))
            errors.scatter_(1, wanted, likelihoods[-1] - 1)
            hidden_gradients.append(errors @ weight)
            weight_gradient += errors.T @ rows
        ctx.save_for_backward(torch.cat(hidden_gradients).to(hidden.dtype), weight_gradient)
        return -torch.cat(likelihoods).to(hidden.dtype).clamp_min(torch.finfo(dtype).tiny).log().mean()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden_gradient, weight_gradient = ctx.saved_tensors
        scale = gradient / len(hidden_gradient)
        return hidden_gradient * scale, weight_gradient * scale, None


def _chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> "zip[tuple[Tensor, Tensor]]":
    rows = len(hidden) if hidden.is_cuda else max(256, _CACHED_LOGITS // len(weight))
    return zip(hidden.split(rows), targets.split(rows), strict=True)
