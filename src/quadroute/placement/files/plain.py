"""quadroute's own plan file, and loads that are plain arrays."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quadroute.placement.files.records import Launch, Source, StoredPlan, make_source
from quadroute.runtime.errors import InputError

FILE_NAME = "plan.json"
PLAN_KEY = "quadroute_plan"

_VERSION = 1


def encode(plan: StoredPlan) -> bytes:
    content = {
        PLAN_KEY: _VERSION,
        "split": plan.rule,
        "model_layers": plan.depth,
        "layers": plan.layers,
        "experts": plan.by_rank.tolist(),
    }
    return f"{json.dumps(content)}\n".encode()


def decode(name: str, content: Mapping[str, Any]) -> StoredPlan:
    if content[PLAN_KEY] != _VERSION:
        raise InputError(f"{name} is a plan of version {content[PLAN_KEY]}; this quadroute reads {_VERSION}")
    layers, depth = content["layers"], content["model_layers"]
    return StoredPlan.of_ranks(name, content["experts"], layers=layers, depth=depth, rule=content["split"])


def launch(plan: StoredPlan, path: Path) -> Launch:
    if plan.rule == "exact":
        note = "The exact split is for `Placement.split` and `split_experts`; engines split evenly."
        return Launch("", [note])
    return Launch("", ["No engine reads this format; add --engine for a plan that yours can load."])


def read_loads(name: str, content: Any) -> list[Source]:
    """An array, a mapping from layer number to counts, or a mapping of named arrays."""
    if not isinstance(content, Mapping):
        return [make_source(name, content)]
    if content and all(str(key).isdecimal() and _axes(row) == 1 for key, row in content.items()):
        return [make_source(name, list(content.values()), layers=[int(key) for key in content])]
    arrays = {key: value for key, value in content.items() if _axes(value) > 1}
    if not arrays:
        keys = ", ".join(map(str, list(content)[:10])) or "none"
        raise InputError(
            f"{name} has no array of (layers, experts) or (steps, layers, experts); keys: {keys}"
        )
    return [make_source(f"{name}[{key}]", array, content.get("layer_ids")) for key, array in arrays.items()]


def _axes(value: Any) -> int:
    """As `np.ndim`, but lists of uneven length count too, so that they are refused and not passed over."""
    return 1 + max(map(_axes, value[:2]), default=0) if isinstance(value, list) else np.ndim(value)
