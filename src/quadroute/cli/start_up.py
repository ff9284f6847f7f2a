"""Import a command's work."""

import gc
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """torch and transformers make a million objects that never die; keep the collector from walking them."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def streaming_imports() -> AbstractContextManager[None]:
    """Set torch up to stream a model. It reads these settings on first use."""
    # Each layer is allocated anew, which huge pages make quicker.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # PyTorch and oneDNN each keep 1,024 CPU kernels, one for each shape, and experts never repeat a shape.
    # Full, those caches hold most of a gigabyte.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    return quick_imports()
