"""Read one file: passages of plain text, or rows of JSON, CSV, Parquet or Arrow. Text may be compressed."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import psutil
import pyarrow
import pyarrow.parquet

from quadroute.runtime.errors import InputError

# A row, after where it stands in its file: "line 3" or "row 3".
PlacedRows = Iterator[tuple[str, Any]]

MAX_ROW_CHARACTERS = 1 << 26
PASSAGE_CHARACTERS = 1 << 13
PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst", ".py")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_UNIT_SEPARATOR = "\x1f"
_ROWS_PER_BATCH = 256
# The text of a JSON array and the objects made from it are in memory together.
_BYTES_PER_JSON_CHARACTER = 6


def suffix_of(path: Path) -> str:
    """The suffix that names the format: ".jsonl" for "a.JSONL.gz"."""
    return (Path(path.stem) if path.suffix.lower() in _CODECS else path).suffix.lower()


def holds_rows(path: Path) -> bool:
    return suffix_of(path) in _ROW_READERS


def read_rows(path: Path) -> PlacedRows:
    return _ROW_READERS[suffix_of(path)](path)


def read_passages(path: Path) -> Iterator[str]:
    """Pieces that end with a line, unless it is very long, and that join up to the whole file."""
    line = 1
    with _opened(path) as file:
        while text := file.read(PASSAGE_CHARACTERS):
            rest_of_line = file.readline(PASSAGE_CHARACTERS)
            text += rest_of_line
            if len(rest_of_line) < PASSAGE_CHARACTERS and not text.endswith("\n"):
                text += "\n"
            _check_encoding(text, path, line)
            line += text.count("\n")
            yield text


def table_rows(batch: pyarrow.RecordBatch | pyarrow.Table) -> Iterator[dict[str, Any]]:
    for row in batch.to_pylist():
        yield {field.name: _as_written(row[field.name], field.type) for field in batch.schema}


def _as_written(value: Any, kind: pyarrow.DataType) -> Any:
    """Undo what a table does to nested values: each object gains every other's keys, or becomes JSON."""
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    codec = _CODECS.get(path.suffix.lower())
    with path.open("rb") as raw:
        stream = pyarrow.CompressedInputStream(raw, codec) if codec else raw
        # Bytes that are not UTF-8 become surrogates here, so that their line can be named.
        with TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as file:
            try:
                yield file
            except OSError as error:
                raise InputError(f"{path} cannot be read as {codec or 'text'}: {error}") from error


def _check_encoding(text: str, path: Path, first_line: int) -> None:
    try:
        text.encode()
        # UTF-16 without a byte-order mark is valid UTF-8, but for its zero bytes.
        fault = text.find("\0")
    except UnicodeEncodeError as error:
        fault = error.start
    if fault >= 0:
        line = first_line + text.count("\n", 0, fault)
        cause = "not UTF-8 text (it has a zero byte)" if text[fault] == "\0" else "not UTF-8 text"
        raise InputError(f"{path}, line {line}: {cause}; save the file as UTF-8")


def _first_line(file: TextIO) -> tuple[int, str]:
    """The number of the first line that is not blank, and the line."""
    number = 1
    while (line := file.readline(MAX_ROW_CHARACTERS + 1)).isspace():
        number += 1
    return number, line


def _lines(file: TextIO, path: Path, start: int, first: str) -> Iterator[str]:
    """`first`, which is line `start`, then the rest of the file."""
    rest = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(chain([first], rest), start):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{path}, line {number}: the row is longer than {MAX_ROW_CHARACTERS:,} characters"
            )
        _check_encoding(line, path, number)
        # Files that were joined end to end each bring their byte-order mark.
        yield line.removeprefix("\ufeff")


def _json_rows(path: Path) -> PlacedRows:
    """Either suffix is used for either layout, so the first line decides."""
    with _opened(path) as file:
        start, first = _first_line(file)
        if first.lstrip().startswith("[") or first.strip() == "{":
            text = first + _rest_of_json(file, path)
            _check_encoding(text, path, start)
            whole = _parsed(text, path, start)
            yield from numbered(whole if isinstance(whole, list) else [whole])
            return
        for number, line in enumerate(_lines(file, path, start, first), start):
            if line.strip():
                yield f"line {number}", _parsed(line.rstrip(), path, number)


def _rest_of_json(file: TextIO, path: Path) -> str:
    pieces, room = [], psutil.virtual_memory().available // _BYTES_PER_JSON_CHARACTER
    while piece := file.read(1 << 20):
        pieces.append(piece)
        room -= len(piece)
        if room < 0:
            raise InputError(f"{path}: this JSON array does not fit in memory; save it as JSON Lines")
    return "".join(pieces)


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line + error.lineno - 1}: not JSON ({error.msg}, column {error.colno}); "
            "give one object a line, or one array of them"
        ) from error
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}, line {line}: the JSON cannot be read: {error}") from error


def _csv_rows(path: Path) -> PlacedRows:
    with _opened(path) as file:
        records = _csv_records(file, path)
        line, header = next(records, (1, []))
        names = [name for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise InputError(f"{path}, line {line}: the header names a column twice")
        for line, fields in records:
            if len(fields) < len(names) or any(map(str.strip, fields[len(header) :])):
                raise InputError(
                    f"{path}, line {line}: {len(fields)} fields under a header of {len(header)}; the first "
                    "line must name the columns, and a field that holds the separator must be in quotes"
                )
            # Files that were joined end to end repeat their header.
            if fields != header:
                yield f"line {line}", dict(zip(header, fields, strict=False))


def _csv_records(file: TextIO, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, after its first line's number. The header shows the separator."""
    start, first = _first_line(file)
    # Excel may name the separator in a line of its own.
    if first.startswith("sep="):
        start, first = start + 1, file.readline(MAX_ROW_CHARACTERS + 1)
    separator = max(",;\t", key=first.count)
    reader = csv.reader(
        _lines(file, path, start, first),
        # With one column nothing separates, and a spreadsheet may leave commas out of quotes.
        delimiter=separator if separator in first else _UNIT_SEPARATOR,
        skipinitialspace=f"{separator} " in first,
        strict=True,
    )
    while True:
        line = start + reader.line_num
        # The limit belongs to the whole process, so it is raised only while a record is read.
        limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            fields = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{path}, line {line}: a quote is out of place ({error})") from error
        finally:
            csv.field_size_limit(limit)
        if fields is None:
            return
        if any(map(str.strip, fields)):
            yield line, fields


def _arrow_rows(path: Path) -> PlacedRows:
    kind = "Parquet" if suffix_of(path) == ".parquet" else "an Arrow stream"
    with path.open("rb") as file:
        try:
            if kind == "Parquet":
                batches = pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_PER_BATCH, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            yield from numbered(row for batch in batches for row in table_rows(batch))
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(f"{path} cannot be read as {kind}: {error}") from error


def numbered(rows: Iterable[Any]) -> PlacedRows:
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


def _refused(path: Path) -> PlacedRows:
    raise InputError(f"{path}: {path.suffix} files are not read; unpack it, or save it as CSV or JSON Lines")


_ROW_READERS: dict[str, Callable[[Path], PlacedRows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_rows),
    **dict.fromkeys((".csv", ".tsv"), _csv_rows),
    **dict.fromkeys((".parquet", ".arrow"), _arrow_rows),
    # Known, so that a data set in one of these is not passed over for its README.
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".xz", ".7z", ".pkl"), _refused),
}
