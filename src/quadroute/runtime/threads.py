"""The library's one thread pool, for kernels that release the GIL. Importing it does not import torch.

Its threads sleep between jobs, and a job never waits for one that has not started, so a busy machine costs
the speed-up and no more. Numba's own parallel layers are not used: OpenMP is unsafe after a fork, and the
work queue across threads.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from numba import config

_CHUNKS_PER_THREAD = 4


def thread_count() -> int:
    """`torch.get_num_threads()`. Without torch: OMP_NUM_THREADS, or else as many as Numba would use."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(asked)) if asked.isdecimal() else config.NUMBA_NUM_THREADS


def parallel_for(kernel: Callable[..., object], count: int, *args: object, grain: int = 1) -> None:
    """Call `kernel(start, stop, *args)` on ranges that cover `range(count)`, of about `grain` items or more.

    Waking a thread takes some 50 microseconds, so `grain` items should take at least that long.
    """
    threads = min(thread_count(), count // max(grain, 1))
    if threads <= 1:
        kernel(0, count, *args)
        return
    size = max(grain, -(-count // (threads * _CHUNKS_PER_THREAD)))
    # Several threads may draw from a list's iterator, unlike a generator.
    starts = iter(list(range(0, count, size)))

    def take_chunks() -> None:
        for start in starts:
            kernel(start, min(start + size, count), *args)

    helpers = []
    try:
        with suppress(RuntimeError):  # Python is exiting, or has no thread to spare: the caller works alone.
            for _ in range(threads - 1):
                helpers.append(_pool().submit(take_chunks))
        take_chunks()
    finally:
        list(starts)  # After an error or Ctrl-C, this leaves the helpers nothing more to take.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="quadroute")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
