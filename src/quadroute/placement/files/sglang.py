"""SGLang: the files of its expert distribution recorder, and the map for `--init-expert-location`."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quadroute.placement.files.records import Launch, Source, StoredPlan, make_source, whole_numbers
from quadroute.runtime.errors import InputError

FILE_NAME = "plan.json"
PLAN_KEY = "physical_to_logical_map"


def encode(plan: StoredPlan) -> bytes:
    """SGLang indexes the map by layer number, so dense layers get a row too. It takes no other key."""
    assert plan.layers is not None
    in_order = np.arange(plan.slots.shape[1]) % plan.num_experts
    rows = np.tile(in_order, (plan.depth or max(plan.layers) + 1, 1))
    rows[plan.layers] = plan.slots
    return f"{json.dumps({PLAN_KEY: rows.tolist()})}\n".encode()


def decode(name: str, content: Mapping[str, Any]) -> StoredPlan:
    rows = whole_numbers(name, content[PLAN_KEY])
    return StoredPlan(rows, layers=list(range(len(rows))), depth=len(rows))


def launch(plan: StoredPlan, path: Path) -> Launch:
    words = ["--ep-size", str(plan.ranks), "--init-expert-location", str(path)]
    if plan.redundant:
        # With an all-to-all back end the default is `static`, which ties each rank to one copy.
        words += ["--ep-num-redundant-experts", str(plan.redundant), "--ep-dispatch-algorithm", "dynamic"]
    return Launch(
        shlex.join(words), ["Leave --enable-eplb off, or SGLang will replace the plan with EPLB's."]
    )


def holds_loads(content: Any) -> bool:
    return isinstance(content, Mapping) and bool({"logical_count", "last_" + PLAN_KEY} & content.keys())


def read_loads(name: str, content: Mapping[str, Any]) -> list[Source]:
    if "logical_count" not in content:
        raise InputError(
            f"{name} is SGLang's per_pass or per_token recording of one rank; "
            "record with --expert-distribution-recorder-mode stat"
        )
    return [make_source(name, content["logical_count"])]
