"""Import a command's work."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """torch and transformers make a million objects that never die; keep the collector from walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
