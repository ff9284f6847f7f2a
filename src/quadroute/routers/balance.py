"""Update the routers' load state, once per optimiser step."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from quadroute.routers.base import Router


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Move every router's state toward even loads, from the batches trained on since the last call.

    In a distributed job every rank of `group` (by default, all) must call this: it makes one all-reduce.
    """
    routers = [module for module in model.modules() if isinstance(module, Router)]
    counts = [router.take_counts() for router in routers]
    if routers and dist.is_available() and dist.is_initialized():
        total = torch.cat(counts, dim=1)
        dist.all_reduce(total, group=group)
        counts = list(total.split([router.num_experts for router in routers], dim=1))
    for router, (load, signal) in zip(routers, counts, strict=True):
        router.balance(load, signal)
        router._unbalanced_calls = -1


def attach(
    model: nn.Module, optimizer: torch.optim.Optimizer, group: "dist.ProcessGroup | None" = None
) -> RemovableHandle:
    """Call `update_balance` after every step of `optimizer`, until the returned handle is removed."""
    if not any(isinstance(module, Router) for module in model.modules()):
        raise ValueError(f"this {type(model).__name__} holds no quadroute router")
    return optimizer.register_step_post_hook(lambda *_: update_balance(model, group))
