"""What the files hold, whichever engine they are for: recorded loads, and plans."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from quadroute.placement.inputs import to_numpy
from quadroute.runtime.errors import InputError

# What one row of a recording counts: a forward pass, a whole run, or a piece of one sequence.
RowKind = Literal["step", "sum", "window"]


@dataclass(frozen=True)
class Source:
    """One array of loads, (rows, layers, experts), with the model's number for each of its layers.

    `depth` counts the model's layers, dense ones included; some formats do not tell it.
    `tokens` is the total of all rows, where those are windows.
    """

    name: str
    loads: NDArray[Any]
    kind: RowKind
    layers: list[int]
    depth: int | None = None
    tokens: int = 0
    note: str = ""


@dataclass(frozen=True)
class StoredPlan:
    """The expert in each slot, (layers, slots of all ranks). What a format does not tell is None."""

    slots: NDArray[np.int64]
    ranks: int | None = None
    layers: list[int] | None = None
    depth: int | None = None
    rule: str = "even"
    engine: str = "quadroute"
    name: str = "the plan"

    @classmethod
    def of_ranks(cls, name: str, experts: Any, **others: Any) -> "StoredPlan":
        """The inverse of `by_rank`."""
        ids = whole_numbers(name, experts)
        if ids.ndim != 3:
            raise InputError(f"{name} has experts of shape {ids.shape}, not (layers, ranks, slots)")
        return cls(ids.reshape(len(ids), -1), ranks=ids.shape[1], **others)

    @property
    def num_experts(self) -> int:
        return int(self.slots.max()) + 1

    @property
    def redundant(self) -> int:
        return self.slots.shape[1] - self.num_experts

    @property
    def by_rank(self) -> NDArray[np.int64]:
        """(layers, ranks, slots): consecutive slots share a rank."""
        assert self.ranks is not None
        return self.slots.reshape(len(self.slots), self.ranks, -1)

    def rows_for(self, layers: Sequence[int], depth: int | None) -> NDArray[np.int64]:
        """The rows of those layers, in a model of `depth` layers."""
        if self.layers is None:
            if len(self.slots) != len(layers):
                raise InputError(f"{self.name} has {len(self.slots)} MoE layers, but the loads {len(layers)}")
            return self.slots
        if self.depth and depth and self.depth != depth:
            raise InputError(f"{self.name} is for a model of {self.depth} layers, but the loads have {depth}")
        if missing := sorted(set(layers) - set(self.layers)):
            raise InputError(f"{self.name} lacks layers {spans(missing)}, which the loads have")
        return self.slots[[self.layers.index(layer) for layer in layers]]


@dataclass(frozen=True)
class Launch:
    """The flags that make an engine load a plan, and what else its user must know."""

    flags: str
    notes: list[str]


def make_source(name: str, value: Any, layers: Any = None) -> Source:
    """Check loads of (steps, layers, experts), or summed ones. With no `layers`, every layer has a row."""
    loads = to_numpy(name, value)
    if not 1 <= loads.ndim <= 3 or not loads.size:
        raise InputError(
            f"{name} has shape {loads.shape}; loads are (steps, layers, experts) or (layers, experts)"
        )
    kind: RowKind = "step" if loads.ndim == 3 else "sum"
    loads = loads.reshape((1,) * (3 - loads.ndim) + loads.shape)
    rows = loads.shape[1]
    numbered = list(range(rows)) if layers is None else layer_numbers(name, layers, rows)
    wrong = ~np.isfinite(loads) | (loads < 0)
    if wrong.any():
        step, layer, expert = np.argwhere(wrong)[0]
        value = loads[step, layer, expert]
        where = f"{f'step {step}, ' * (kind == 'step')}layer {numbered[layer]}, expert {expert}"
        fault = "negative" if np.isfinite(value) else "not finite"
        raise InputError(f"{name}: the load at {where} is {fault} ({value}); loads are counts of tokens")
    order = np.argsort(numbered)
    return Source(name, loads[:, order], kind, sorted(numbered), depth=rows if layers is None else None)


def whole_numbers(name: str, value: Any) -> NDArray[np.int64]:
    """An array of ids: whole numbers from 0."""
    array = to_numpy(name, value)
    wrong = ~((array >= 0) & (array < 2**31) & (array == np.floor(array)))
    if wrong.any():
        raise InputError(f"{name} must hold whole numbers from 0, but holds {array[wrong][0]}")
    return array.astype(np.int64)


def layer_numbers(name: str, value: Any, rows: int) -> list[int]:
    layers = whole_numbers(f"{name}: the list of layers", value)
    if layers.shape != (rows,) or len(set(layers)) != rows:
        raise InputError(f"{name} has {rows} layers, so it needs {rows} different layer numbers")
    return layers.tolist()


def spans(layers: Sequence[int]) -> str:
    """Rising layer numbers in short, as in `0, 3-60`."""
    runs = np.split(np.asarray(layers), np.flatnonzero(np.diff(layers) != 1) + 1)
    return ", ".join(f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
