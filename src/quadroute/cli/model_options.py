"""What `inspect`, `shrink` and `evaluate` have in common on the command line."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Model = Annotated[str, Argument(help="A folder, or a name on the Hugging Face hub.")]
Text = Annotated[
    list[Path] | None,
    Option(metavar="FILE...", help="UTF-8 text, JSON Lines (text or messages), or folders of them."),
]
# An option takes one value, so the rest of `--text a b c` arrives as arguments.
MoreText = Annotated[list[Path] | None, Argument(hidden=True, metavar="")]
Ranks = Annotated[int | None, Option(help="Expert-parallel ranks to spread the load over.")]
Seed = Annotated[int, Option(help="Picks the sample of the text.")]


def all_text(text: list[Path] | None, more: list[Path] | None) -> list[Path]:
    return [*(text or []), *(more or [])]


def use_huge_pages() -> None:
    """Call before torch is imported. Streaming allocates each layer anew, and page faults add up."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def show(tables: Sequence[Any], notes: Sequence[str], folder: Path | None) -> None:
    """Print a command's result, from the first process only."""
    from quadroute.report.table import print_table
    from quadroute.runtime.processes import leads
    from quadroute.runtime.progress import printable

    if not leads():
        return
    for table in tables:
        print_table(table)
        print()
    for line in [*notes, *([f"Report: {folder / 'report.html'}"] if folder else [])]:
        print(printable(line))
