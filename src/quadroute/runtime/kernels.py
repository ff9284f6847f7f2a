"""Compile functions with Numba, and keep the machine code on disk for as long as it is current."""

import re
import sys
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from numba import njit

# For `fastmath`. It lets sums vectorise, but keeps NaN and infinity, which must reach the caller.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}

_IMPORT = re.compile(r"^(?:from|import) ([\w.]+)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def kernel(function: Any = None, /, **options: Any) -> Any:
    """Compile a function that Python calls. It releases the GIL, and divides by zero as NumPy does.

    It is compiled for each call's types. `options` are Numba's.
    """
    if function is None:
        return partial(kernel, **options)
    # Numba watches only a kernel's own file, though it compiles in helpers and constants from others.
    # It names the cache after the function, so a new name makes a new cache.
    function.__qualname__ = f"{function.__name__}_{_fingerprint(function.__module__)}"
    compiler = partial(njit, nogil=True, error_model="numpy", **options)
    try:
        return compiler(cache=True)(function)
    except RuntimeError:  # No folder is writable, so each process compiles for itself.
        return compiler()(function)


def step(function: Any = None, /, **options: Any) -> Callable[..., Any]:
    """Compile a function that only kernels call. They hold its machine code in their own caches."""
    if function is None:
        return partial(step, **options)
    return njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, **options)(function)


@cache
def _fingerprint(module: str) -> str:
    """A hash of a module's source, and of all that it imports from its own package, however indirectly."""
    package = module.partition(".")[0]
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        path = getattr(sys.modules.get(name), "__file__", None)
        if path is None or name in sources or name.partition(".")[0] != package:
            continue
        sources[name] = Path(path).read_text("utf-8")
        for origin, members in _IMPORT.findall(sources[name]):
            waiting += [origin, *(f"{origin}.{member}" for member in re.findall(r"\w+", members))]
    return sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]
