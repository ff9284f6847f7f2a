"""vllm-ascend: the snapshot that its static placement reads."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quadroute.placement.files.records import Launch, StoredPlan, whole_numbers
from quadroute.placement.files.vllm import EPLB_FLAGS, ranks_note
from quadroute.runtime.errors import InputError

FILE_NAME = "plan.json"
PLAN_KEY = "target"

_VERSION = 1


def encode(plan: StoredPlan) -> bytes:
    """The rows are those of the MoE layers alone, in order, and no other key is allowed."""
    repeats = np.argwhere(np.diff(np.sort(plan.by_rank)) == 0)
    if len(repeats):
        row, rank, _ = repeats[0]
        raise InputError(
            f"vllm-ascend refuses two copies of an expert on one rank, as in row {row}, rank {rank}"
        )
    target = {
        "num_logical_experts": plan.num_experts,
        "num_redundant_experts": plan.redundant,
        "physical_to_logical_map": plan.slots.tolist(),
    }
    return f"{json.dumps({'version': _VERSION, 'ep_size': plan.ranks, PLAN_KEY: target})}\n".encode()


def decode(name: str, content: Mapping[str, Any]) -> StoredPlan:
    if content["version"] != _VERSION:
        raise InputError(f"{name} is a snapshot of version {content['version']}; quadroute reads {_VERSION}")
    slots = whole_numbers(name, content[PLAN_KEY]["physical_to_logical_map"])
    return StoredPlan(slots, ranks=int(content["ep_size"]))


def launch(plan: StoredPlan, path: Path) -> Launch:
    copies = json.dumps({"num_redundant_experts": plan.redundant})
    static = json.dumps({"eplb_config": {"mode": "static", "expert_placement_path": str(path)}})
    return Launch(shlex.join([*EPLB_FLAGS, copies, "--additional-config", static]), [ranks_note(plan)])
