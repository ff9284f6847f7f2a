"""Loads in a CSV file: a row for each layer, or a row for each count."""

import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from quadroute.placement.files.records import Source, make_source, whole_numbers
from quadroute.placement.inputs import MAX_SLOTS
from quadroute.runtime.errors import InputError, check_range

SUFFIXES = (".csv", ".tsv")

_DELIMITERS = "\t;,|"
_ROLES = {
    "step": r"(step|iter|iteration|batch)s?(_?(id|idx|index))?",
    "layer": r"layers?(_?(id|idx|index))?",
    "expert": r"experts?(_?(id|idx|index))?",
    "count": r"(logical_|token_|num_)?(count|load|token)s?",
}

Row = tuple[int, list[str]]


def read_table(path: Path) -> Source:
    """With no header, rows are layers and columns experts. A header may name `step`, `layer` and `expert`."""
    rows = _read_rows(path)
    header = rows.pop(0)[1] if rows and _is_header(rows[0][1]) else None
    if not rows:
        raise InputError(f"{path} has no rows of loads")
    width = len(header or rows[0][1])
    values = np.array([_read_numbers(path, row, width) for row in rows])
    if header is None:
        return make_source(str(path), values)
    columns = _name_columns(path, header, values)
    if "count" in columns:
        return _gather(path, columns, columns.pop("count"))
    experts = sorted(name for name in columns if isinstance(name, int))
    if not experts or experts[0] > 1 or experts != list(range(experts[0], experts[-1] + 1)):
        raise InputError(f"{path} needs a column for each expert, or the columns layer, expert and count")
    if "step" in columns and "layer" not in columns:
        raise InputError(f"{path} has a step column, so it needs a layer column too")
    counts = np.stack([columns[expert] for expert in experts], axis=1)
    return _gather(path, columns, counts) if "layer" in columns else make_source(str(path), counts)


def _read_rows(path: Path) -> list[Row]:
    """Each line's number and cells, without blank lines, titles and columns of remarks."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8; save it as CSV UTF-8") from error
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in lines))
    # NumPy's `savetxt` writes its header as a comment.
    lines = [line.removeprefix("# ") for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error
    rows = [(line, cells) for line, cells in rows if any(cells)]
    while len(rows) > 1 and sum(map(bool, rows[0][1])) == 1 and _is_header(rows[0][1]):
        rows.pop(0)
    if delimiter == ";":
        _refuse_grouped_digits(path, rows)
    width = max((len(cells) for _, cells in rows), default=0)
    used = [index for index in range(width) if not _holds_remarks(rows, index)]
    return [(line, [cells[index] for index in used if index < len(cells)]) for line, cells in rows]


def _holds_remarks(rows: list[Row], index: int) -> bool:
    """Whether a column has no numbers, and no name that promises some."""
    name, *cells = [cells[index] if index < len(cells) else "" for _, cells in rows]
    return not (_role(name) or name[-1:].isdigit() or any(map(_is_number, cells)))


def _refuse_grouped_digits(path: Path, rows: list[Row]) -> None:
    """Where spreadsheets separate cells with semicolons, 1.234 is over a thousand."""
    for line, cells in rows:
        for cell in cells:
            if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", cell):
                raise InputError(f"{path}, line {line}: {cell} is ambiguous; write counts with digits alone")


def _is_header(cells: list[str]) -> bool:
    """Mostly words, or the numbers 0, 1, 2, ... or 1, 2, 3, ... that a data frame gives its columns."""
    names = [cell for cell in cells if cell]
    numbering = [[str(start + index) for index in range(len(names))] for start in (0, 1)]
    worded = [not _is_number(name) for name in names]
    return names in numbering or _role(names[0]) is not None or sum(worded) > len(names) / 2


def _is_number(cell: str) -> bool:
    """Numbers that are refused later, such as 1,234 and NaN, count too."""
    return bool(re.fullmatch(r"[-+.\d][-+\d\s.,'e]*|nan|-?inf", cell.lower()))


def _role(name: str) -> str | None:
    name = "_".join(name.lower().split())
    return next((role for role, pattern in _ROLES.items() if re.fullmatch(pattern, name)), None)


def _read_numbers(path: Path, row: Row, width: int) -> list[float]:
    line, cells = row
    if len(cells) != width:
        raise InputError(f"{path}, line {line}: {len(cells)} cells, but the first row has {width}")
    numbers = []
    for column, cell in enumerate(cells, 1):
        try:
            numbers.append(float(cell))
        except ValueError:
            raise InputError(
                f"{path}, line {line}, column {column}: {cell!r} is not a plain number"
            ) from None
    return numbers


def _name_columns(path: Path, header: list[str], values: NDArray[np.float64]) -> dict[str | int, NDArray]:
    """Each column under its role, or under the number of its expert."""
    columns: dict[str | int, NDArray] = {}
    for index, name in enumerate(header):
        key: str | int | None = _role(name)
        if index == 0 and not name:
            # A data frame's index: the layers, unless another column names them.
            if "layer" in map(_role, header):
                continue
            key = "layer"
        elif key is None and (numbered := re.fullmatch(r"\D*(\d+)", name)):
            key = int(numbered[1])
        if key is None or key in columns:
            raise InputError(
                f"{path}: cannot place the column {name!r}; columns are step, layer, and either "
                "expert and count, or one for each expert that ends in its number"
            )
        columns[key] = values[:, index]
    if "count" in columns and not {"layer", "expert"} <= columns.keys():
        raise InputError(f"{path} has a count column, so it needs layer and expert columns too")
    if "expert" in columns and "count" not in columns:
        raise InputError(f"{path} has an expert column, so it needs a count column too")
    return columns


def _gather(path: Path, columns: dict[str | int, NDArray], counts: NDArray[np.float64]) -> Source:
    """Put each row's count, or counts, where its step, layer and expert say."""
    roles = [role for role in ("step", "layer", "expert") if role in columns]
    ids = {role: whole_numbers(f"{path}: the {role} column", columns[role]) for role in roles}
    keys, repeats = np.unique(np.stack(list(ids.values()), axis=1), axis=0, return_counts=True)
    if repeats.max() > 1:
        place = ", ".join(f"{role} {key}" for role, key in zip(roles, keys[repeats.argmax()], strict=True))
        raise InputError(f"{path} has more than one row for {place}")
    layers, layer_of = np.unique(ids["layer"], return_inverse=True)
    steps, step_of = np.unique(ids.get("step", np.zeros_like(layer_of)), return_inverse=True)
    if counts.ndim == 1:
        # Numbered from 1, the experts would gain one that the model does not have.
        if ids["expert"].min() > 0:
            raise InputError(f"{path} has no row for expert 0; number the experts from 0")
        check_range(f"{path}: an expert's number", ids["expert"].max(), 0, MAX_SLOTS - 1)
        loads = np.zeros((len(steps), len(layers), ids["expert"].max() + 1))
        loads[step_of, layer_of, ids["expert"]] = counts
    else:
        loads = np.zeros((len(steps), len(layers), counts.shape[1]))
        loads[step_of, layer_of] = counts
    return make_source(str(path), loads if "step" in ids else loads[0], layers)
