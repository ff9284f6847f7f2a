"""Masks and labels, which turning an input into an array would drop without a word."""

from typing import Any

import numpy as np
from torch.masked import MaskedTensor

# What the axes of each argument run over, counted from the last. Any further axis runs over the batch.
_AXES = {
    "A": ("variables", "variables"),
    "Z": ("variables", "observations"),
    "b": ("variables",),
    "y": ("observations",),
    "B": ("variables", "equalities"),
    "c": ("equalities",),
    "start": ("variables",),
}


def refuse_mask(name: str, value: Any) -> None:
    """A masked array with nothing masked is an ordinary one."""
    parts = value if isinstance(value, list | tuple) else [value]
    masks = (part.mask for part in parts if not callable(getattr(part, "mask", callable)))
    if isinstance(value, MaskedTensor) or any(np.any(mask) for mask in masks):
        raise ValueError(f"{name} has a mask, which the solver cannot honour; fill or drop those entries")


def check_labels(values: dict[str, Any]) -> None:
    """Axes are matched by position, so those of pandas and xarray objects must list the same labels."""
    first: dict[str, tuple[str, Any]] = {}
    for name, value in values.items():
        axes = _labels(value)
        if name in ("b", "y") and len(axes) == 2 and len(axes[1]) == 1:
            axes = axes[:1]  # A column vector.
        batch_axes = (f"batch axis {-1 - k}" for k in range(len(axes)))
        for role, labels in zip((*_AXES[name], *batch_axes), reversed(axes), strict=False):
            owner, expected = first.setdefault(role, (name, labels))
            if _disagree(labels, expected):
                raise ValueError(
                    f"{name} and {owner} label their {role} differently: {list(labels[:4])} against "
                    f"{list(expected[:4])} at the start; reindex one to the other's order, or pass arrays"
                )
            if _is_unnamed(expected):
                first[role] = (name, labels)


def _labels(value: Any) -> list[Any]:
    if hasattr(value, "get_index"):
        return [value.get_index(dimension) for dimension in value.dims]
    return value.axes if hasattr(value, "reindex") else []


def _disagree(labels: Any, expected: Any) -> bool:
    """0, 1, 2, ... is no labelling, unless the other side holds the same numbers in another order."""
    if len(labels) != len(expected) or labels.equals(expected):
        return False
    return not (_is_unnamed(labels) or _is_unnamed(expected)) or set(labels) == set(expected)


def _is_unnamed(labels: Any) -> bool:
    return np.array_equal(labels, np.arange(len(labels)))
