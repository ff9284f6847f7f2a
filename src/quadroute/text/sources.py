"""Turn what a user gives as text into a list of sources: files, or rows that are in memory."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow

from quadroute.runtime.errors import InputError
from quadroute.runtime.progress import announce
from quadroute.text.formats import PLAIN_SUFFIXES, holds_rows, read_rows, suffix_of, table_rows
from quadroute.text.rows import read_row

# A file or a folder, several of them, or the strings or rows themselves.
Text = str | PathLike[str] | Iterable[Any]

# What describes a data set, by the first word of its name, and what the `datasets` library saves beside one.
_CARDS = {"readme", "license", "licence", "notice", "citation", "changelog"}
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_ALWAYS_DATA = (".jsonl", ".ndjson", ".parquet", ".arrow")
_LFS_POINTER = b"version https://git-lfs"


class Rows:
    """Strings or rows that were given in Python. They can be read more than once."""

    def __init__(self, rows: Iterable[Any]) -> None:
        self.rows, self.name = rows, "the given rows"

    def __str__(self) -> str:
        return self.name


Source = Path | Rows


def find_sources(text: Text | Rows | None, column: str | None = None) -> list[Source]:
    """The files named and those under the folders named, in a fixed order, or the rows. None gives none."""
    if text is None:
        return []
    sources: list[Source] = []
    for each in _paths_or_rows(text):
        if isinstance(each, Rows):
            sources.append(each)
        elif not each.exists():
            raise InputError(f"{each}: no such file or folder")
        else:
            sources += map(_downloaded, _files_to_read(each, column) if each.is_dir() else [each])
    return sources


def stamp(source: Source) -> list[str | int]:
    """What changes when the source does, so that a resumed job can tell."""
    if isinstance(source, Path):
        return [str(source.resolve()), source.stat().st_size, source.stat().st_mtime_ns]
    digest = hashlib.sha256()
    for row in source.rows:
        digest.update(ascii(row).encode())
    return [source.name, digest.hexdigest()]


def _paths_or_rows(text: Any) -> list[Source]:
    if isinstance(text, str | PathLike | Rows):
        return [text if isinstance(text, Rows) else Path(text)]
    # Iterating over a table or a data frame would give its columns.
    if isinstance(text, pyarrow.Table | pyarrow.RecordBatch):
        text = table_rows(text)
    elif hasattr(text, "columns") and hasattr(text, "to_dict"):
        text = text.to_dict("records")
    if isinstance(text, Mapping):
        raise InputError("text must be paths, strings or rows, and not a mapping; pick one split or column")
    items = list(text) if isinstance(text, Iterator) else text
    if not any(True for _ in items):
        raise InputError("the list of text files is empty")
    if all(map(_names_a_source, items)):
        return [item if isinstance(item, Rows) else Path(item) for item in items]
    return [Rows(items)]


def _names_a_source(item: Any) -> bool:
    """A name that is misspelt must be refused, and not be taken for a very short text."""
    if not isinstance(item, str):
        return isinstance(item, PathLike | Rows)
    if not item or not item.isprintable():
        return False
    is_one_word = item.isascii() and " " not in item
    # Unlike those of `Path`, these tests take a string of any length.
    is_there = os.path.lexists(item) or os.path.lexists(item.rpartition("/")[0])
    return is_one_word or is_there or _has_known_suffix(Path(item))


def _has_known_suffix(path: Path) -> bool:
    return holds_rows(path) or suffix_of(path) in PLAIN_SUFFIXES


def _files_to_read(folder: Path, column: str | None) -> list[Path]:
    """A data set's folder has more bytes of rows than of plain text. Any other holds prose or code."""
    found = [path for path in _walk(folder, set()) if path.name not in _METADATA]
    files = list(filter(_has_known_suffix, found))
    if broken := [path for path in files if not path.exists()]:
        raise InputError(f"{broken[0]} is a link to a file that does not exist")
    content = [path for path in files if holds_rows(path) or not _is_card(path)]
    tables = [path for path in content if holds_rows(path)]
    if 2 * _bytes(tables) > _bytes(content):
        return [path for path in content if path.suffix != ".py"]
    # Data under an unknown suffix must not be passed over for the README beside it.
    if not files or (not content and found != files):
        raise InputError(f"{folder} holds no text or data file that is known by its suffix; name the files")
    # Beside prose or code, a file such as package.json is not meant as text.
    doubtful = [path for path in tables if suffix_of(path) not in _ALWAYS_DATA]
    strays = [path for path in doubtful if not _starts_with_text(path, column)]
    if strays:
        announce(f"{folder}: leaving out what has no rows of text: {', '.join(p.name for p in strays[:5])}")
    return sorted(set(content if content and _has_hub_card(folder) else files) - set(strays))


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Visible files in order, through links too. A folder is entered once, however many links lead to it."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__MACOSX":
            continue
        if not path.is_dir():
            if path.is_file() or path.is_symlink():
                yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_card(path: Path) -> bool:
    return path.name.lower().replace("_", ".").replace("-", ".").split(".")[0] in _CARDS


def _has_hub_card(folder: Path) -> bool:
    """The hub's cards open with a block of YAML."""
    card = folder / "README.md"
    return card.is_file() and card.read_bytes().startswith(b"---")


def _bytes(files: list[Path]) -> int:
    return sum(path.stat().st_size for path in files)


def _starts_with_text(path: Path, column: str | None) -> bool:
    try:
        return any(read_row(row, column) for _, row in read_rows(path))
    except (ValueError, RecursionError):
        return False


def _downloaded(path: Path) -> Path:
    if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull`")
    return path
