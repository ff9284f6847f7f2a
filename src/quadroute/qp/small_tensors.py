"""Small CPU tensors that nothing records are solved as arrays: torch's dispatch costs more than the solve."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from quadroute.runtime.operators import is_intercepted

# They are copied, since Tensor.numpy would forbid resizing the caller's storage.
_MAX_NUMBERS = 16_384


def as_arrays(values: tuple[Any, ...]) -> list[Any] | None:
    """Copies of the tensors in NumPy, or None if the call must go through torch."""
    if is_intercepted(values):
        return None
    arrays: list[Any] = []
    for value in values:
        if value is None:
            arrays.append(None)
        elif _is_plain(value):
            arrays.append(value.clone().numpy())
        else:
            return None
    return arrays


def as_tensors(parts: tuple[Any, ...], single: bool) -> list[Tensor]:
    """A solution's real parts in the caller's dtype, and then its counts."""
    dtype = np.float32 if single else np.float64
    return [*(torch.from_numpy(np.asarray(part, dtype)) for part in parts[:-1]), torch.from_numpy(parts[-1])]


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, Parameter)
        and value.is_cpu
        and value.layout is torch.strided
        and value.dtype in (torch.float64, torch.float32)
        and value.numel() <= _MAX_NUMBERS
        and not (value.requires_grad and torch.is_grad_enabled())
    )
