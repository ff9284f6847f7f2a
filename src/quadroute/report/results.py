"""results.json: strict JSON that names its command and the version of its format."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from quadroute import __version__
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import write_text
from quadroute.text.sources import Rows

FORMAT = 1


def plain(value: Any) -> Any:
    """Turn dataclasses, arrays, tensors and paths into JSON's types. NaN and infinity become None."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, PathLike | Rows) else value


def write_results(path: Path, command: str, results: Any) -> None:
    """Write a mapping or a dataclass atomically, after the keys `format`, `command` and `quadroute`."""
    content = {"format": FORMAT, "command": command, "quadroute": __version__, **plain(results)}
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def read_results(path: Path, command: str) -> dict[str, Any]:
    """Read what `write_results` wrote for the same command."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict) or (content.get("format"), content.get("command")) != (FORMAT, command):
        raise InputError(f"{path} does not hold results of `{command}` in format {FORMAT}")
    return content
