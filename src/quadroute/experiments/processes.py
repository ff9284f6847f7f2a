"""Join the other processes that torchrun started, if there are any."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed


def rank_and_count() -> tuple[int, int]:
    """This process's rank, and how many processes train together."""
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def leads() -> bool:
    """Whether this is the one process that writes and prints."""
    return (rank_and_count()[0] if distributed.is_initialized() else int(os.environ.get("RANK", 0))) == 0


def wait_for_all() -> None:
    if distributed.is_initialized():
        distributed.barrier()


def launched_count() -> int:
    """How many processes torchrun started, or the caller has joined."""
    return rank_and_count()[1] if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Make `device` current and, under torchrun, open the process group unless the caller has."""
    opens = launched_count() > 1 and not distributed.is_initialized()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if opens:
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            if opens:
                distributed.destroy_process_group()
