"""Allocate large CPU tensors on huge pages, and use them again.

First touching fresh pages can take longer than the arithmetic that fills them, and a training step asks for
the same sizes every time.
"""

import weakref
from math import prod

import numpy as np
import torch
from torch import Tensor

# From this size NumPy asks Linux for huge pages, which PyTorch does not.
_LARGE = 2**22
_MOST_IDLE = 2**29
_ALIGNMENT = 64
# Oldest first. A block can come back on any thread at any time, so each use of this is one atomic call.
_idle: dict[int, np.ndarray] = {}


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`."""
    size = prod(shape) * like.element_size()
    if type(like) is not Tensor or not like.is_cpu or size < _LARGE:
        return like.new_empty(shape)
    block = _take(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    # The storage owns this view, so it dies with the last tensor that uses it.
    view = block[start : start + size]
    weakref.finalize(view, _give_back, block)
    return like.new_empty(0).set_(torch.from_numpy(view).untyped_storage()).resize_(shape)


def _take(size: int) -> np.ndarray:
    for key, block in reversed(_idle.copy().items()):
        if block.size == size and _idle.pop(key, None) is not None:
            return block
    return np.empty(size, np.uint8)


def _give_back(block: np.ndarray) -> None:
    _idle[id(block)] = block
    total = 0
    for key, kept in reversed(_idle.copy().items()):
        if total + kept.size > _MOST_IDLE:
            _idle.pop(key, None)
        else:
            total += kept.size
