"""The output folder of a command that writes only its results and a page."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import TypeVar

from quadroute.report.page import Page, write_page
from quadroute.report.results import write_results
from quadroute.runtime import processes
from quadroute.runtime.output import check_vacant, numbered_folder

Result = TypeVar("Result")


def vacant_folder(out: str | PathLike[str] | None, command: str) -> Path:
    folder = numbered_folder(command) if out is None else Path(out)
    check_vacant(folder)
    return folder


def save_report(folder: Path, command: str, result: Result, page: Callable[[Result], Page]) -> None:
    if processes.leads():
        # Another run may have taken the folder while this one worked.
        check_vacant(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_results(folder / "results.json", command, result)
        write_page(folder / "report.html", page(result))
