"""One self-contained HTML page: a verdict, then sections of paragraphs, tables and pictures."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from quadroute import __version__
from quadroute.report.picture import Picture
from quadroute.report.table import Table
from quadroute.runtime.output import write_text
from quadroute.runtime.printable import printable


@dataclass(frozen=True)
class Section:
    """Pictures that follow one another stand side by side where the screen allows."""

    title: str
    blocks: Sequence[str | Table | Picture]


@dataclass(frozen=True)
class Page:
    title: str
    verdict: Sequence[str]
    sections: Sequence[Section]


def write_page(path: Path, page: Page) -> None:
    """Write the page atomically. Every string is escaped; the page has no script and loads nothing."""
    templates = Environment(
        loader=PackageLoader("quadroute.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["base64"] = lambda text: b64encode(text.encode(errors="replace")).decode()
    write_text(path, templates.get_template("page.html").render(page=page, version=__version__))
