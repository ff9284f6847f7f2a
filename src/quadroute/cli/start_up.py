"""Import a command's work."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports(*, huge_pages: bool = False) -> Iterator[None]:
    """torch and transformers make a million objects that never die; keep the collector from walking them.

    `huge_pages` is for streaming, which allocates each layer anew. torch reads the setting on first use.
    """
    if huge_pages:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
