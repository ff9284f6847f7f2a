"""Allocate large CPU tensors on huge pages."""

from math import prod

import numpy as np
import torch
from torch import Tensor

_NUMPY_ASKS_FOR_HUGE_PAGES = 2**22


def empty(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. NumPy asks Linux for huge pages and PyTorch does not, and first touching
    small pages can take longer than the arithmetic that fills them.
    """
    size = prod(shape) * like.element_size()
    if type(like) is not Tensor or not like.is_cpu or size < _NUMPY_ASKS_FOR_HUGE_PAGES:
        return like.new_empty(shape)
    block = np.empty(size + 64, np.uint8)
    start = -block.ctypes.data % 64
    storage = torch.from_numpy(block[start : start + size]).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(shape)
