"""Progress bars, on standard error and only when that is a terminal."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from quadroute.runtime.printable import printable
from quadroute.runtime.processes import leads

T = TypeVar("T")


def track(items: Iterable[T], description: str, *, total: int | None = None) -> Generator[T, None, None]:
    """Yield `items` under a bar that disappears when they end."""
    # Some releases of Rich print a blank line for a bar that is disabled.
    if not (sys.stderr.isatty() and leads()):
        yield from items
        return
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        yield from bar.track(items, total=total, description=printable(description))


def announce(message: str) -> None:
    """Print one plain line of progress, which also suits a log file."""
    if leads():
        print(printable(message), file=sys.stderr, flush=True)
