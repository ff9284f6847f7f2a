"""The device that a job runs on: its choice, its memory and its clock."""

import os
import time
from collections.abc import Callable

import psutil
import torch

from quadroute.runtime.errors import InputError

GIB = 2**30


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """Resolve "auto", "cpu", "cuda" or "cuda:N". Under torchrun, "cuda" is this process's own GPU."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in present:
        raise InputError(f"device {name!r} is not available; this machine has {', '.join(present)}")
    return torch.device(name)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def clock(device: torch.device) -> float:
    """The time in seconds, once `device` has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def seconds(call: Callable[[], object], device: torch.device) -> float:
    started = clock(device)
    call()
    return clock(device) - started
