"""Write and read a plan in any engine's format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quadroute.placement.files import plain, sglang, tensorrt_llm, vllm, vllm_ascend
from quadroute.placement.files.containers import open_file
from quadroute.placement.files.records import Launch, StoredPlan, layer_numbers
from quadroute.runtime.errors import InputError, check_choice, check_count
from quadroute.runtime.output import atomic_file


class Engine(Protocol):
    """What each engine's module has. `PLAN_KEY` is a key that only its plans hold."""

    FILE_NAME: str
    PLAN_KEY: str

    def encode(self, plan: StoredPlan) -> bytes: ...
    def decode(self, name: str, content: Mapping[str, Any]) -> StoredPlan: ...
    def launch(self, plan: StoredPlan, path: Path) -> Launch: ...


ENGINES: dict[str, Engine] = {
    "quadroute": plain,
    "sglang": sglang,
    "tensorrt-llm": tensorrt_llm,
    "vllm": vllm,
    "vllm-ascend": vllm_ascend,
}


def check_engine(engine: str, rule: str) -> None:
    check_choice("engine", engine, ENGINES)
    if rule == "exact" and engine != "quadroute":
        raise InputError(
            f"{engine} shares an expert's tokens evenly among its copies, so plan it with the even split"
        )


def write_plan(
    path: str | PathLike[str],
    experts: NDArray[np.int64],
    *,
    engine: str = "quadroute",
    rule: str = "even",
    layers: Sequence[int] | None = None,
    depth: int | None = None,
) -> Launch:
    """Write `experts`, (layers, ranks, slots), whole or not at all. Returns how to load the file.

    `layers` is the model's number for each row, by default 0, 1, ..., and `depth` counts all of its layers.
    """
    check_engine(engine, rule)
    numbered = list(range(len(experts)) if layers is None else layers)
    plan = _checked(StoredPlan.of_ranks("the plan", experts, layers=numbered, depth=depth, rule=rule))
    content = ENGINES[engine].encode(plan)
    with atomic_file(Path(path)) as partial:
        partial.write_bytes(content)
    return ENGINES[engine].launch(plan, Path(path).absolute())


def read_plan(path: str | PathLike[str]) -> StoredPlan:
    """Read a plan of any engine, whoever wrote it; its keys tell which."""
    name, content = str(path), open_file(Path(path))
    engine = engine_of(content)
    if engine is None:
        keys = ", ".join(each.PLAN_KEY for each in ENGINES.values())
        raise InputError(f"{name} is not a plan: it has none of the keys {keys}")
    try:
        plan = ENGINES[engine].decode(name, content)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{name} is not a whole {engine} plan: it lacks {error}") from error
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not laid out as a {engine} plan: {error}") from error
    return _checked(replace(plan, engine=engine, name=name))


def engine_of(content: Any) -> str | None:
    """The engine whose plan a file holds, if it holds one."""
    keys = content.keys() if isinstance(content, Mapping) else ()
    return next((name for name, engine in ENGINES.items() if engine.PLAN_KEY in keys), None)


def _checked(plan: StoredPlan) -> StoredPlan:
    if plan.slots.ndim != 2 or not plan.slots.size:
        raise InputError(f"{plan.name} has shape {plan.slots.shape}, not (layers, slots)")
    if plan.redundant < 0:
        raise InputError(
            f"{plan.name} names expert {plan.num_experts - 1}, but has too few slots for so many"
        )
    for row, experts in enumerate(plan.slots):
        if len(homeless := np.setdiff1d(np.arange(plan.num_experts), experts)):
            raise InputError(f"{plan.name} gives expert {homeless[0]} no slot in row {row}")
    if plan.layers is None:
        return plan
    layers = layer_numbers(plan.name, plan.layers, len(plan.slots))
    if plan.depth is not None:
        check_count(f"{plan.name}: the model's layers", plan.depth, max(layers) + 1)
    return replace(plan, layers=layers)
