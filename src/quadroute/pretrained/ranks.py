"""Share a job among the processes that torchrun started. With one process, all of this does nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from quadroute.runtime.errors import InputError

T = TypeVar("T")

# The others wait while the first process samples text or writes a checkpoint of any size.
_PATIENCE = timedelta(hours=12)


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Join torchrun's process group, unless there is none or the caller already has."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_share(items: Sequence[T]) -> Sequence[T]:
    if len(items) < world_size():
        raise InputError(
            f"{world_size()} processes cannot share {len(items)} windows; give more text or tokens"
        )
    return items[rank() :: world_size()]


def summed(tensor: Tensor) -> Tensor:
    """The sum over all processes, in place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gathered(item: T) -> list[T]:
    """Every process's item, in rank order. All wait for all, so this is also a barrier."""
    items = [item] * world_size()
    if world_size() > 1:
        dist.all_gather_object(items, item)
    return items
