"""Open a file of arrays by its suffix. Nothing in a file is ever run."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import safetensors.numpy
import yaml

from quadroute.placement.inputs import from_tensor
from quadroute.runtime.errors import InputError


def open_file(path: Path) -> Any:
    """The file's content, as arrays, lists and mappings."""
    suffix = path.suffix.lower()
    if suffix not in OPENERS:
        raise InputError(
            f"cannot tell the format of {path}; its name must end in one of {', '.join(OPENERS)}"
        )
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    try:
        return OPENERS[suffix](path)
    except (InputError, MemoryError, PermissionError):
        raise
    except Exception as error:
        # Each library has errors of its own for a damaged file, and some have several.
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path} is damaged, or is not a {suffix} file: {cause}") from error


def _open_numpy(path: Path) -> Any:
    with path.open("rb") as file:
        content = np.load(file, allow_pickle=False)
        return dict(content) if isinstance(content, Mapping) else content


def _open_json_lines(path: Path) -> list[Any]:
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise InputError(f"{path}, line {number}: not JSON ({error})") from error
    return rows


def _open_torch(path: Path) -> Any:
    import torch

    def as_arrays(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: as_arrays(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [as_arrays(item) for item in value]
        if isinstance(value, torch.Tensor):
            return from_tensor(value)
        return value

    try:
        return as_arrays(torch.load(path, map_location="cpu", weights_only=True))
    except UnpicklingError as error:
        raise InputError(
            f"{path} is damaged or holds more than tensors, and opening that could run code; "
            "save the loads as a tensor or as .npy"
        ) from error


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".npy": _open_numpy,
    ".npz": _open_numpy,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".jsonl": _open_json_lines,
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".safetensors": safetensors.numpy.load_file,
    **dict.fromkeys((".yaml", ".yml"), lambda path: yaml.safe_load(path.read_bytes())),
}
