"""The output folder of a command that writes only its results and a page."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from quadroute.report.page import Page, write_page
from quadroute.report.results import write_results
from quadroute.runtime.output import Folder, check_vacant, claimed
from quadroute.runtime.processes import from_leader

Result = TypeVar("Result")


def write_report(folder: Path, command: str, result: Result, page: Callable[[Result], Page]) -> None:
    """Write both files or neither, so that a command which was stopped here can be repeated."""
    write_page(folder / "report.html", page(result))
    try:
        write_results(folder / "results.json", command, result)
    except BaseException:
        (folder / "report.html").unlink()
        raise


def publish(
    out: Folder | None, command: str, result_in: Callable[[Path], Result], page: Callable[[Result], Page]
) -> Result:
    """Claim the folder only now that the work is done, so that a run which fails leaves nothing."""

    def write() -> Result:
        with claimed(out, command) as folder:
            check_vacant(folder)
            write_report(folder, command, result := result_in(folder), page)
        return result

    return from_leader(write)
