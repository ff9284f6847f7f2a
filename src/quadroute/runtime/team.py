"""Run `nogil` kernels on PyTorch's own OpenMP threads.

Between matrix products those threads spin, so a thread pool of ours would have to fight them for the cores.
They are no safer after a fork than PyTorch is, so code that must survive one uses `threads.parallel_for`.
"""

import ctypes
from collections.abc import Callable
from itertools import count as count_up

import torch

from quadroute.runtime.threads import parallel_for, shared_chunks

_jobs: dict[int, Callable[[], None]] = {}
_tickets = count_up(1)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t)
_run_job = _Callback(lambda ticket: _jobs[ticket]())
_run_on_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def team_for(kernel: Callable[..., object], count: int, *args: object, grain: int = 1) -> None:
    """As `parallel_for`. PyTorch operations inside `kernel` each use one thread."""
    threads = torch.get_num_threads()
    if _run_on_team is None or min(threads, count // grain) <= 1:
        parallel_for(kernel, count, *args, grain=grain)
        return
    chunks, ticket = shared_chunks(count, threads, grain), next(_tickets)
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            for start, stop in chunks:
                kernel(start, stop, *args)
        except BaseException as error:  # ctypes would print it and go on.
            errors.append(error)

    _jobs[ticket] = drain
    try:
        _run_on_team(_run_job, ctypes.c_size_t(ticket), threads, 0)
    finally:
        del _jobs[ticket]
    if errors:
        raise errors[0]
    if next(chunks, None) is not None:
        raise KeyboardInterrupt  # It struck before `drain` could catch it.
