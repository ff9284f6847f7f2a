"""TensorRT-LLM: its folder of expert statistics, and the YAML of its static load balancer."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from quadroute.placement.files.containers import open_file
from quadroute.placement.files.records import Launch, Source, StoredPlan, make_source, whole_numbers
from quadroute.runtime.errors import InputError

FILE_NAME = "plan.yaml"
PLAN_KEY = "initial_global_assignments"
RANK_FILE = re.compile(r"rank\d+\.safetensors")
META_FILE = "meta_info.json"


def encode(plan: StoredPlan) -> bytes:
    assert plan.layers is not None
    content = {
        "num_slots": plan.slots.shape[1],
        "layer_updates_per_iter": 0,
        PLAN_KEY: dict(zip(plan.layers, plan.slots.tolist(), strict=True)),
    }
    return yaml.safe_dump(content, default_flow_style=None, sort_keys=False, width=np.inf).encode()


def decode(name: str, content: Mapping[str, Any]) -> StoredPlan:
    rows = dict(content[PLAN_KEY])
    return StoredPlan(whole_numbers(name, list(rows.values())), layers=[int(layer) for layer in rows])


def launch(plan: StoredPlan, path: Path) -> Launch:
    setting = f"moe_config: {{load_balancer: {json.dumps(str(path))}}}"
    return Launch(f"--ep_size {plan.ranks} --config config.yaml", [f"In config.yaml, set {setting}"])


def read_loads(files: Sequence[Path], running: StoredPlan | None) -> Source:
    """Add up the ranks' files of one run, whose keys are `<iteration>_<layer>`.

    With its load balancer on, TensorRT-LLM counts slots and not experts, and the files do not say so.
    `running` is the plan that it had then.
    """
    name = str(files[0].parent)
    counts = [entry for path in files for entry in _read_rank(path)]
    if not counts:
        raise InputError(f"{name} holds no iterations; check EXPERT_STATISTIC_ITER_RANGE")
    iterations, layers, rows = zip(*counts, strict=True)
    if len(widths := {len(row) for row in rows}) > 1:
        raise InputError(f"the files in {name} disagree in their number of experts: {sorted(widths)}")
    steps, step_of = np.unique(iterations, return_inverse=True)
    numbered, layer_of = np.unique(layers, return_inverse=True)
    loads = np.zeros((len(steps), len(numbered), len(rows[0])), np.int64)
    np.add.at(loads, (step_of, layer_of), np.stack(rows))
    source = make_source(name, loads, numbered)
    if running is None or running.slots.shape[1] != loads.shape[2]:
        note = "If TensorRT-LLM recorded with its load balancer on, give that YAML file as --previous."
        return replace(source, note=note)
    return _by_expert(source, running)


def _read_rank(path: Path) -> list[tuple[int, int, Any]]:
    entries = []
    for key, value in open_file(path).items():
        match = re.fullmatch(r"(\d+)_(\d+)", key)
        if not match or value.ndim != 1:
            raise InputError(f"{path}: {key!r} is not a row of counts named <iteration>_<layer>")
        entries.append((int(match[1]), int(match[2]), whole_numbers(f"{path}[{key}]", value)))
    return entries


def _by_expert(source: Source, running: StoredPlan) -> Source:
    loads = np.zeros((*source.loads.shape[:2], running.num_experts), np.int64)
    for layer, experts in enumerate(running.rows_for(source.layers, source.depth)):
        np.add.at(loads[:, layer].T, experts, source.loads[:, layer].T)
    note = "Counts are read as those of the slots of --previous, as TensorRT-LLM records them under a plan."
    return replace(source, loads=loads, note=note)
