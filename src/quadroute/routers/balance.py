"""Update the routers' load state, once per optimiser step, and keep it the same on all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from quadroute.routers.base import Router


@torch.no_grad()
def update_balance(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Move every router's state toward even loads, from the batches trained on since the last call.

    In a distributed job every rank of `group` (by default, all) must call this: it makes one all-reduce.
    The first call also runs `sync_routers`.
    """
    routers = _routers(model)
    counts = [router.take_counts() for router in routers]
    if routers and _has_peers(group):
        if any(router._unbalanced_calls >= 0 for router in routers):
            sync_routers(model, group)
        counts = _summed(counts, group)
    for router, (load, signal) in zip(routers, counts, strict=True):
        router.balance(load, signal)
        router._unbalanced_calls = -1


def attach(
    model: nn.Module, optimizer: torch.optim.Optimizer, group: "dist.ProcessGroup | None" = None
) -> RemovableHandle:
    """Call `update_balance` after every step of `optimizer`, until the returned handle is removed."""
    if not _routers(model):
        raise ValueError(f"this {type(model).__name__} holds no quadroute router")
    return optimizer.register_step_post_hook(lambda *_: update_balance(model, group))


@torch.no_grad()
def sync_routers(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> None:
    """Give every rank the first rank's router buffers.

    FSDP leaves buffers alone, so ranks with their own seeds or token counts would each keep their own tables.
    """
    for router in _routers(model) if _has_peers(group) else ():
        saved = router.state_dict().keys()
        state = {name: _first(buffer, group) for name, buffer in router.named_buffers() if name in saved}
        router.load_state_dict(state, strict=False)


def _routers(model: nn.Module) -> list[Router]:
    return [module for module in model.modules() if isinstance(module, Router)]


def _has_peers(group: "dist.ProcessGroup | None") -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1


def _summed(counts: list[Tensor], group: "dist.ProcessGroup | None") -> list[Tensor]:
    total = torch.cat([own.to(counts[0].device) for own in counts], dim=1)
    dist.all_reduce(total, group=group)
    parts = total.split([own.shape[1] for own in counts], dim=1)
    return [part.to(own.device) for part, own in zip(parts, counts, strict=True)]


def _first(tensor: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """The first rank's tensor, whose shape may differ: a table's length depends on the token counts."""
    shape = torch.tensor([0, *tensor.shape], device=tensor.device)
    dist.broadcast(shape, group=group, group_src=0)
    first = tensor.clone() if dist.get_rank(group) == 0 else tensor.new_empty(shape[1:].tolist())
    dist.broadcast(first, group=group, group_src=0)
    return first
