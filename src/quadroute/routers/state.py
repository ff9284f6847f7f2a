"""A router's options, and the record of them that its saved state carries."""

from dataclasses import is_dataclass
from numbers import Real
from typing import Any

from torch import nn

_NOT_OPTIONS = {"training", "needs_updates", "spreads"}


def router_options(router: nn.Module) -> dict[str, Any]:
    """The class, and the numbers, strings and flags that a router and its parts hold, as JSON values.

    This reads a user's router too. Tensors are left out, so a table's seed and counts are not among them.
    """
    options: dict[str, Any] = {"class": type(router).__name__}
    for path, module in router.named_modules():
        for name, value in vars(module).items():
            if not name.startswith("_") and name not in _NOT_OPTIONS and _is_plain(value):
                options[f"{path}.{name}".removeprefix(".")] = _as_json(value)
    return options


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | Real) or is_dataclass(value)


def _as_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, Real) else repr(value)
