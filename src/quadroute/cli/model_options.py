"""What `inspect`, `shrink` and `evaluate` have in common on the command line."""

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
