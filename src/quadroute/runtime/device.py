"""Choose the device that a job runs on."""

import os

import torch

from quadroute.runtime.errors import InputError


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
