"""The error for input that a user can put right."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Integral


class InputError(ValueError):
    """A file or an option cannot be used. The command line prints the message alone, on one line."""


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Refuse a value outside [low, high], and NaN."""
    if not low <= value <= high:
        bounds = f"at least {low:,}" if high == float("inf") else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be {bounds}, got {value}")


def check_count(name: str, value: int, low: int, high: float = float("inf")) -> None:
    """Refuse all but a whole number in [low, high]."""
    if not isinstance(value, Integral):
        raise InputError(f"{name} must be a whole number, got {value!r}")
    check_range(name, value, low, high)


def check_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


@contextmanager
def advice_on_stop(advice: str) -> Iterator[None]:
    """Attach `advice` to Ctrl-C or a failed write; the command line prints it on the same line."""
    try:
        yield
    except (KeyboardInterrupt, OSError) as stop:
        stop.add_note(advice)
        raise
