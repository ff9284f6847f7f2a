"""Compile a kernel for one signature, on first use, and keep it on disk."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any
from zlib import crc32

from numba import njit, types

# Inputs are declared read-only, so that one compilation serves writable arrays too.
STACK, TABLE = (types.Array(types.float64, axes, "C", readonly=True) for axes in (3, 2))
REAL, WHOLE, FLAG, GROUP = types.float64, types.int64, types.boolean, types.Tuple


@cache
def _fingerprint() -> int:
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "precision.py", here.parent / "status.py"]
    return crc32(b"".join(source.read_bytes() for source in sources))


def compile_kernel(function: Callable[..., None], *arguments: Any) -> Callable[..., None]:
    """Numba notices changes only to a kernel's own file, so the cache's name covers those that it calls."""
    function.__qualname__ = f"{function.__name__}_{_fingerprint():08x}"
    return njit(types.void(*arguments), cache=True, nogil=True, error_model="numpy")(function)
