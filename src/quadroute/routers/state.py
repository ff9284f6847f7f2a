"""Router state that survives its usual handling, and the record of options that is saved with it.

Whole numbers are stored as float32 digits from 1 to 256. Casting to float16 or bfloat16 keeps those exact.
Averaging moves them by less than rounding undoes, where it would truncate an integer. And zeroed memory is
no number at all.
"""

import json
from dataclasses import is_dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quadroute.runtime.errors import InputError

VERSION = 1
RECORD_LENGTH = 512
_NOT_OPTIONS = {"training", "needs_updates", "uses_positions"}


def to_digits(numbers: np.ndarray) -> Tensor:
    """Nonnegative integers as digits along a new last axis, the highest first."""
    shifts = range(0, max(int(numbers.max()), 1).bit_length(), 8)
    digits = np.stack([(numbers >> shift) % 256 + 1 for shift in reversed(shifts)], -1)
    return torch.from_numpy(digits.astype(np.float32))


def from_digits(digits: Tensor) -> Tensor:
    numbers, *lower = (digits.round().long() - 1).unbind(-1)
    for digit in lower:
        numbers = 256 * numbers + digit
    return numbers


def write_record(options: dict[str, Any]) -> Tensor:
    """The version and `options` as JSON. Its length is fixed, as a distributed checkpoint needs."""
    text = json.dumps({"version": VERSION, "options": options}, default=_as_json).ljust(RECORD_LENGTH)
    if len(text) > RECORD_LENGTH:
        raise InputError(f"recorded_options() must fit in {RECORD_LENGTH} characters of JSON, got {text}")
    return to_digits(np.array(list(text.encode())))


def check_record(name: str, record: Tensor, options: dict[str, Any]) -> None:
    """Refuse the saved entry `name` if it is damaged, of another version, or of other options."""
    try:
        saved = json.loads(bytes(from_digits(record).tolist()))
        version, saved_options = saved["version"], dict(saved["options"])
    except (ValueError, TypeError, KeyError):
        raise InputError(f"{name} is damaged: the state was rescaled, or mixed with another's") from None
    if version != VERSION:
        raise InputError(f"{name} has version {version}, but this quadroute reads {VERSION}; upgrade it")
    for option, value in json.loads(json.dumps(options, default=_as_json)).items():
        if saved_options.get(option, value) != value:
            raise InputError(
                f"the state was saved with {option}={saved_options[option]!r}, but this router has "
                f"{option}={value!r}; build it alike, or delete the entry {name} to load it anyway"
            )


def router_options(router: nn.Module) -> dict[str, Any]:
    """The class, and the numbers, strings and flags that a new router and its parts hold, as JSON values.

    This reads a user's router too. Tensors are left out, so a table's seed and counts are not among them.
    """
    options: dict[str, Any] = {"class": type(router).__name__}
    for path, module in router.named_modules():
        for name, value in vars(module).items():
            if not name.startswith("_") and name not in _NOT_OPTIONS and _is_plain(value):
                options[f"{path}.{name}".removeprefix(".")] = value
    return json.loads(json.dumps(options, default=_as_json))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | Real) or is_dataclass(value)


def _as_json(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else repr(value)
