"""Share a job among the processes that torchrun started. With one process, all of this does nothing.

Only `joined` imports torch, so that commands which need none start quickly.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from quadroute.runtime.errors import InputError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# The others wait while the first process writes a checkpoint, of any size.
_PATIENCE = timedelta(hours=12)


@contextmanager
def joined(device: "torch.device") -> Iterator[None]:
    """Make `device` current and, under torchrun, open the process group unless the caller has."""
    import torch
    from torch import distributed

    opens = launched_count() > 1 and not distributed.is_initialized()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if opens:
            # Optimisers import this, and its default arguments would keep an open group for good.
            import_module("torch.distributed.nn")
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=_PATIENCE)
        try:
            yield
        finally:
            if opens:
                # The group's threads end only once nothing holds it. One that outlives Python can abort it.
                gc.collect()
                distributed.destroy_process_group()


def _open_group() -> Any:
    """`torch.distributed`, or None if no process group is open."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_initialized() else None


def rank() -> int:
    return group.get_rank() if (group := _open_group()) else 0


def world_size() -> int:
    return group.get_world_size() if (group := _open_group()) else 1


def launched_count() -> int:
    """How many processes torchrun started, whether or not they have joined yet."""
    return world_size() if _open_group() else int(os.environ.get("WORLD_SIZE", 1))


def leads() -> bool:
    """Whether this is the one process that writes and prints."""
    return (rank() if _open_group() else int(os.environ.get("RANK", 0))) == 0


def my_share(windows: Sequence[T]) -> Sequence[T]:
    if len(windows) < world_size():
        raise InputError(f"{world_size()} processes cannot share {len(windows)} windows; give more text")
    return windows[rank() :: world_size()]


def summed(tensor: "torch.Tensor") -> "torch.Tensor":
    """The sum over all processes, in place."""
    if world_size() > 1:
        _open_group().all_reduce(tensor)
    return tensor


def gathered(item: T) -> list[T]:
    """Every process's item, in rank order."""
    items = [item] * world_size()
    if world_size() > 1:
        _open_group().all_gather_object(items, item)
    return items


def from_leader(decide: Callable[[], T]) -> T:
    """Call `decide` in the first process alone. Every process gets its answer, or its refusal."""
    answer: Any = None
    if leads():
        try:
            answer = decide()
        except InputError as refusal:
            answer = refusal
    answer = gathered(answer)[0]
    if isinstance(answer, InputError):
        raise answer
    return answer


def wait_for_all() -> None:
    gathered(None)
