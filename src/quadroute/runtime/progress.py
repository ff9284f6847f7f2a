"""Progress bars, on standard error and only when that is a terminal."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

T = TypeVar("T")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _leads() -> bool:
    return os.environ.get("RANK", "0") == "0"


def track(items: Iterable[T], description: str, *, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a bar that disappears when they end."""
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        disable=not (sys.stderr.isatty() and _leads()),
    ) as bar:
        yield from bar.track(items, total=total, description=printable(description))


def announce(message: str) -> None:
    """Print one plain line of progress, which also suits a log file."""
    if _leads():
        print(printable(message), file=sys.stderr, flush=True)
