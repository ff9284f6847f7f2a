"""Check the sizes, loads and layouts that users give, and convert them to NumPy."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from quadroute.runtime.errors import InputError, check_count

MAX_SLOTS = 4096
# Past this, float64 cannot count single tokens.
MAX_TOKENS = 2**50


def check_sizes(num_experts: int, *, ranks: int, redundant: int = 0, groups: int = 1, nodes: int = 1) -> None:
    """Refuse sizes that no placement has, and name the nearest that work."""
    for name, value in (("ranks", ranks), ("groups", groups), ("nodes", nodes)):
        check_count(name, value, 1, MAX_SLOTS)
    check_count("redundant", redundant, 0)
    if num_experts + redundant > MAX_SLOTS:
        raise InputError(
            f"{num_experts} experts and {redundant} copies pass the limit of {MAX_SLOTS:,} slots"
        )
    if num_experts % groups:
        working = _nearest(groups, divisors(num_experts))
        raise InputError(f"{num_experts} experts do not form {groups} equal groups; try groups={working}")
    if groups % nodes or ranks % nodes:
        working = _nearest(nodes, (count for count in divisors(groups) if ranks % count == 0))
        advice = ", or give the model's number of routing groups" if groups == 1 else ""
        raise InputError(
            f"{nodes} nodes cannot hold equal shares of groups={groups} and ranks={ranks}; "
            f"try nodes={working}{advice}"
        )

    most = num_experts * (ranks // nodes - 1)
    if redundant > most:
        raise InputError(
            f"redundant={redundant} would put an expert twice on one rank; the most is redundant={most}"
        )
    if (num_experts + redundant) % ranks:
        working = _nearest(redundant, range(-num_experts % ranks, most + 1, ranks))
        other_ranks = _nearest(ranks, (n for n in divisors(num_experts + redundant) if n % nodes == 0))
        raise InputError(
            f"{ranks} ranks cannot hold equal shares of {num_experts} experts and {redundant} copies; "
            f"try redundant={working}" + (f", or ranks={other_ranks}" if other_ranks else "")
        )


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _nearest(asked: int, working: Iterable[int]) -> str:
    """The working sizes just below and above the one asked for."""
    sizes = sorted(working)
    around = [size for size in sizes if size < asked][-1:] + [size for size in sizes if size > asked][:1]
    return " or ".join(map(str, around))


def to_numpy(name: str, values: Any) -> np.ndarray:
    if _is_tensor(values):
        values = from_tensor(values)
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries; fill them first")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths") from error
    if array.dtype.kind not in "iuf":
        stray = next((item for item in array.flat if not isinstance(item, int | float)), array.dtype)
        raise InputError(f"{name} must hold only numbers, but holds {str(stray)[:40]!r}")
    return array


def from_tensor(tensor: Any) -> np.ndarray:
    # NumPy has no bfloat16.
    return (tensor.cpu().double() if tensor.is_floating_point() else tensor).numpy(force=True)


def like(given: Any, result: np.ndarray) -> Any:
    """A tensor on the device of `given` if that is a tensor, or else the array itself."""
    return sys.modules["torch"].from_numpy(result).to(given.device) if _is_tensor(given) else result


def _is_tensor(values: Any) -> bool:
    # Whoever has a tensor has imported torch. Planning from files need not wait for that import.
    return "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)


def checked_loads(loads: Any, *, whole: bool = False) -> np.ndarray:
    """Tokens for each expert, as float64."""
    given = to_numpy("loads", loads)
    array = np.ascontiguousarray(given, dtype=np.float64)
    if array.size and not 0 <= array.min() <= array.max() <= MAX_TOKENS:
        _refuse_first(array, ~((array >= 0) & (array <= MAX_TOKENS)), "finite, and from 0 to 2**50")
    if whole and given.dtype.kind == "f" and (array % 1).any():
        _refuse_first(array, array % 1 != 0, "whole numbers of tokens")
    return array


def _refuse_first(loads: np.ndarray, wrong: np.ndarray, rule: str) -> None:
    where = np.argwhere(wrong)[0].tolist()
    raise InputError(f"loads must be {rule}, but loads{where} is {loads[tuple(where)]}")


def checked_steps(loads: Any) -> np.ndarray:
    """Loads to plan from, as (steps, layers, experts)."""
    array = checked_loads(loads)
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"loads must have the shape (steps, layers, experts) or (layers, experts), got {array.shape}"
        )
    return array if array.ndim == 3 else array[None]


def checked_layout(experts: Any) -> np.ndarray:
    """Expert ids of (layers, ranks, slots), where every layer has every expert, as a new int64 array."""
    array = to_numpy("experts", experts)
    if array.ndim != 3 or not array.size or array.dtype.kind == "f":
        raise InputError(
            f"a placement holds whole ids of (layers, ranks, slots), got {array.dtype} {array.shape}"
        )
    if array.min() < 0 or array.max() >= array[0].size:
        raise InputError(
            f"expert ids must be from 0 to {array[0].size - 1}, got {array.min()} to {array.max()}"
        )
    array = np.array(array, dtype=np.int64, order="C")
    present = np.zeros((len(array), array.max() + 1), bool)
    np.put_along_axis(present, array.reshape(len(array), -1), True, axis=1)
    if not present.all():
        layer, expert = np.argwhere(~present)[0]
        raise InputError(f"expert {expert} has no slot in layer {layer}")
    return array
