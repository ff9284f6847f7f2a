"""Let one Numba kernel serve float32, float64 and bfloat16, which NumPy lacks and so sees as uint16."""

import math
from typing import Any

import numpy as np
import torch
from numba import types
from numba.extending import overload
from torch.utils.dlpack import from_dlpack, to_dlpack

from quadroute.runtime.memory import empty

# Lets sums vectorise, but keeps NaN and infinity, which must reach the loss.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}
KERNEL = {"cache": True, "nogil": True, "fastmath": FAST_MATH, "error_model": "numpy"}
# For a kernel's steps. Without reference counts, which they do not need, a call costs nothing.
INLINE = {"forceinline": True, "fastmath": FAST_MATH, "error_model": "numpy", "_nrt": False}


def array(tensor: torch.Tensor) -> np.ndarray:
    """A contiguous array for `load` and `store`. Float16 is widened, so it can only be read."""
    # `numpy()` marks a storage as never resizable, and FSDP frees a parameter by resizing it.
    # So an alias takes the mark.
    tensor = from_dlpack(to_dlpack(tensor.detach().contiguous()))
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return (tensor.float() if tensor.dtype == torch.float16 else tensor).numpy()


def writable(like: torch.Tensor, *shape: int) -> torch.Tensor:
    """An empty tensor that a kernel can fill, to be cast to `like.dtype` afterwards."""
    return like.new_empty(shape, dtype=torch.float32) if like.dtype == torch.float16 else empty(like, *shape)


def load(row: Any, index: int) -> Any:
    """In a kernel: `row[index]` as a float."""
    raise NotImplementedError("load runs only inside a Numba kernel")


def store(row: Any, index: int, value: Any) -> None:
    """In a kernel: `row[index] = value`, rounded to the nearest even."""
    raise NotImplementedError("store runs only inside a Numba kernel")


@overload(load)
def _load(row, index):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    if row.dtype == types.uint16:
        return lambda row, index: np.uint32(np.uint32(row[index]) << np.uint32(16)).view(np.float32)
    return lambda row, index: row[index]


@overload(store)
def _store(row, index, value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    def plain(row, index, value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        row[index] = value

    def rounded(row, index, value):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        bits = np.float32(value).view(np.uint32)
        odd = np.uint32(bits >> np.uint32(16)) & np.uint32(1)
        row[index] = np.uint16(np.uint32(bits + np.uint32(0x7FFF) + odd) >> np.uint32(16))

    return rounded if row.dtype == types.uint16 else plain


def exp(x: Any) -> Any:
    """In a kernel: the exponential, in a form that vectorises. In float32, x is clipped to [-60, 60]."""
    raise NotImplementedError("exp runs only inside a Numba kernel")


@overload(exp, jit_options={"fastmath": {"contract"}, "forceinline": True})
def _exp(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    """2**n times a Taylor polynomial."""

    def single(x):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        x = min(max(x, np.float32(-60)), np.float32(60))
        n = np.rint(x * np.float32(1 / math.log(2)))
        r = x - n * np.float32(math.log(2))
        tail = np.float32(1 / 24) + r * (np.float32(1 / 120) + r * np.float32(1 / 720))
        series = np.float32(1) + r * (
            np.float32(1) + r * (np.float32(1 / 2) + r * (np.float32(1 / 6) + r * tail))
        )
        return series * np.int32(np.int32(np.int32(n) + np.int32(127)) << np.int32(23)).view(np.float32)

    return single if x == types.float32 else lambda x: math.exp(x)
