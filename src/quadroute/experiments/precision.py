"""Mixed precision, where the hardware has it."""

import torch

from quadroute._compat import cpu_multiplies_bfloat16


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """A context for "float32", "bfloat16" or "auto"; weights stay in float32."""
    # A CUDA graph cannot hold casts that are cached from one step to the next.
    enabled = _resolve(precision, device) == "bfloat16"
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=device.type == "cpu")


def describe_machine(precision: str, device: torch.device) -> str:
    """The device and precision in words, such as "CPU, 2 threads, bfloat16"."""
    threads = torch.get_num_threads()
    cpu = f"CPU, {threads} thread{'s' * (threads > 1)}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, {_resolve(precision, device)}"


def _resolve(precision: str, device: torch.device) -> str:
    """Turn "auto" into bfloat16 only if the device multiplies it natively; emulated, it is slower."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = cpu_multiplies_bfloat16()
    return "bfloat16" if native else "float32"
