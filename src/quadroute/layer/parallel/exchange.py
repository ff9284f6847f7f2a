"""The collectives that move rows and counts among the ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Sizes = list[int] | None  # rows for each rank; None is equal parts

REFUSED = "another rank's batch is past max_tokens"


def all_gather(values: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's (n,) values, as (ranks, n)."""
    gathered = values.new_empty(group.size(), len(values))
    dist.all_gather(list(gathered), values, group=group)
    return gathered


def all_to_all(rows: Tensor, sent: Sizes, received: Sizes, group: dist.ProcessGroup) -> Tensor:
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


def to_experts(rows: Tensor, sent: Sizes, received: Sizes, group: dist.ProcessGroup) -> Tensor:
    """Send rows out. Their gradients come back multiplied by the ranks, which undoes `from_experts`."""
    return _Exchange.apply(rows, sent, received, group, group.size())


def from_experts(rows: Tensor, sent: Sizes, received: Sizes, group: dist.ProcessGroup) -> Tensor:
    """Return rows that came with these sizes. The experts' gradients are the mean over the ranks' losses."""
    return _Exchange.apply(rows, received, sent, group, 1 / group.size())


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Sizes, received: Sizes, group: Any, scale: float) -> Tensor:
        ctx.reverse, ctx.scale = (received, sent, group), scale
        return all_to_all(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("split experts have no second derivatives; do not pass create_graph=True")
        return all_to_all(gradient, *ctx.reverse).mul_(ctx.scale), None, None, None, None
