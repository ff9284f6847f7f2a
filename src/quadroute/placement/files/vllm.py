"""vLLM: its summed expert counts, the routed experts that it returns, and `initial_placement`."""

import json
import re
import shlex
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quadroute.placement.files.records import Launch, Source, StoredPlan, make_source, whole_numbers
from quadroute.placement.inputs import MAX_SLOTS, to_numpy
from quadroute.runtime.errors import InputError

FILE_NAME = "plan.npz"
PLAN_KEY = "phys2log"
EPLB_FLAGS = ("--enable-expert-parallel", "--enable-eplb", "--eplb-config")
RANK_FILE = re.compile(r"expert_counts_dp\d+\.npz")

_PHASES = ("counts_prefill", "counts_decode")
_WINDOW_TOKENS = 256
_MOST_PICKS = 32


def encode(plan: StoredPlan) -> bytes:
    file = BytesIO()
    np.savez(file, phys2log=plan.slots, layer_ids=np.array(plan.layers), world_size=np.array(plan.ranks))
    return file.getvalue()


def decode(name: str, content: Mapping[str, Any]) -> StoredPlan:
    slots = whole_numbers(name, content[PLAN_KEY])
    return StoredPlan(slots, ranks=int(content["world_size"]), layers=content["layer_ids"])


def launch(plan: StoredPlan, path: Path) -> Launch:
    config = json.dumps({"initial_placement": str(path), "rebalance": False})
    limit = (
        "vLLM 0.36 loads a plan only for DeepSeek-V4.1 on ROCm, with --moe-backend aiter_mega_moe. "
        "For another model, `quadroute shrink --ranks` reorders the checkpoint itself."
    )
    return Launch(shlex.join([*EPLB_FLAGS, config]), [ranks_note(plan), limit])


def ranks_note(plan: StoredPlan) -> str:
    return f"The tensor-parallel size times the data-parallel size must be {plan.ranks}."


def holds_counts(content: Any) -> bool:
    return isinstance(content, Mapping) and any(phase in content for phase in _PHASES)


def read_counts(name: str, content: Mapping[str, Any]) -> list[Source]:
    """One sum for prefill and one for decode. A draft model's counts are left out: vLLM cannot place it."""
    phases = [phase for phase in _PHASES if phase in content]
    return [make_source(f"{name}[{phase}]", content[phase], content.get("layer_ids")) for phase in phases]


def find_routes(name: str, content: Any) -> list[NDArray[Any]]:
    """Each request's expert ids, (tokens, layers, k), from saved responses."""
    routes = [to_numpy(name, _decoded(name, value)) for value in _routed_experts(content)]
    routes = [ids for ids in routes if ids.size]
    for ids in routes:
        if not _holds_ids(ids):
            raise InputError(f"{name}: routed_experts of shape {ids.shape} are not (tokens, layers, k) ids")
    return routes


def looks_like_routes(array: NDArray[Any]) -> bool:
    """Tell a bare array of ids from counts of the same shape.

    A token never picks an expert twice, and a step's counts have about the same total in every layer.
    A few rows of counts could pass both tests by chance, so those must also have one of vLLM's types.
    """
    if not _holds_ids(array) or not 2 <= array.shape[2] <= _MOST_PICKS:
        return False
    sample = array[:: 1 + len(array) // 4096]
    used = np.count_nonzero(sample, axis=2) > 0
    if used.sum() < 1000 and array.dtype not in (np.uint8, np.uint16):
        return False
    totals = sample.sum(axis=2)
    uneven = used & (totals < 0.9 * totals.max(axis=1, keepdims=True))
    return bool(np.diff(np.sort(sample[used])).all() and uneven.sum() > used.sum() / 4)


def count_routes(routes: Sequence[tuple[str, NDArray[Any]]]) -> Source:
    """Cut the named requests into windows, and count each window's picks."""
    first_name, first = routes[0]
    layers, experts = first.shape[1], max(int(ids.max()) for _, ids in routes) + 1
    windows = []
    for name, ids in routes:
        if ids.shape[1] != layers:
            raise InputError(f"{name} has routes for {ids.shape[1]} layers, but {first_name} for {layers}")
        windows += [
            _count_window(ids[start : start + _WINDOW_TOKENS], experts)
            for start in range(0, len(ids), _WINDOW_TOKENS)
        ]
    tokens = sum(len(ids) for _, ids in routes)
    note = f"The loads are counted from the expert ids of {tokens:,} tokens."
    return replace(make_source(first_name, np.stack(windows)), kind="window", tokens=tokens, note=note)


def _count_window(ids: NDArray[Any], experts: int) -> NDArray[np.int64]:
    """vLLM leaves zeros where it captured nothing, as in a dense layer.

    With one pick for each token, a zero may be expert 0, so only a whole layer of them is left out.
    """
    _, layers, picks = ids.shape
    captured = np.count_nonzero(ids, axis=2 if picks > 1 else (0, 2)) > 0
    cells = ids.astype(np.int64) + experts * np.arange(layers)[:, None]
    cells = cells[np.broadcast_to(captured, ids.shape[:2])]
    return np.bincount(cells.ravel(), minlength=layers * experts).reshape(layers, experts)


def _holds_ids(array: NDArray[Any]) -> bool:
    return array.ndim == 3 and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < MAX_SLOTS


def _routed_experts(content: Any) -> Iterator[Any]:
    if isinstance(content, Mapping):
        if content.get("routed_experts") is not None:
            yield content["routed_experts"]
        yield from _routed_experts(content.get("choices"))
    elif isinstance(content, list):
        for item in content:
            if isinstance(item, Mapping):
                yield from _routed_experts(item)


def _decoded(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return np.load(BytesIO(b64decode(value)), allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise InputError(f"{name}: routed_experts is not a .npy file in base64, as vLLM sends") from error
