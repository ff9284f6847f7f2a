"""Run `nogil` kernels on a thread pool that follows `torch.get_num_threads()`.

Numba's own parallel layers are not used: OpenMP is unsafe after a fork, and the work queue across threads.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_CHUNKS_PER_THREAD = 4


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="quadroute")


if hasattr(os, "register_at_fork"):
    # A forked child inherits the pool but none of its threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)


def shared_chunks(count: int, threads: int, grain: int) -> Iterator[tuple[int, int]]:
    """Starts and stops that cover `range(count)`. Several threads may draw from this, unlike a generator."""
    size = max(grain, -(-count // (threads * _CHUNKS_PER_THREAD)))
    return iter([(start, min(start + size, count)) for start in range(0, count, size)])


def parallel_for(kernel: Callable[..., object], count: int, *args: object, grain: int = 1) -> None:
    """Call `kernel(start, stop, *args)` on ranges that cover `range(count)`, of `grain` items or more."""
    threads = min(torch.get_num_threads(), count // max(grain, 1))
    if threads <= 1:
        kernel(0, count, *args)
        return
    chunks = shared_chunks(count, threads, grain)

    def drain() -> None:
        for start, stop in chunks:
            kernel(start, stop, *args)

    helpers = [_pool().submit(drain) for _ in range(threads - 1)]
    try:
        drain()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
