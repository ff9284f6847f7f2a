"""What `inspect`, `shrink` and `evaluate` have in common on the command line."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from quadroute.cli.options import TEXT_HELP
from quadroute.cli.start_up import quick_imports

Model = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")]
Text = Annotated[list[Path] | None, Option(metavar="FILE...", help=TEXT_HELP)]
# An option takes one value, so the rest of `--text a b c` arrives as arguments.
MoreText = Annotated[list[Path] | None, Argument(hidden=True, metavar="")]
Ranks = Annotated[int | None, Option(help="Expert-parallel ranks to spread the load over.")]
Seed = Annotated[int, Option(help="Picks the sample of the text.")]


def streaming_imports() -> AbstractContextManager[None]:
    """Set torch up to stream a model. It reads these settings on first use."""
    # Each layer is allocated anew, which huge pages make quicker.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # PyTorch and oneDNN each keep 1,024 CPU kernels, one for each shape, and experts never repeat a shape.
    # Full, those caches hold most of a gigabyte.
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    return quick_imports()


def all_text(text: list[Path] | None, more: list[Path] | None) -> list[Path] | None:
    return [*(text or []), *(more or [])] or None


def show(tables: Sequence[Any], notes: Sequence[str], folder: Path | None) -> None:
    """Print a command's result, from the first process only."""
    from quadroute.report.table import print_table
    from quadroute.runtime.printable import printable
    from quadroute.runtime.processes import leads

    if not leads():
        return
    for table in tables:
        print_table(table)
        print()
    for line in [*notes, *([f"Report: {folder / 'report.html'}"] if folder else [])]:
        print(printable(line))
