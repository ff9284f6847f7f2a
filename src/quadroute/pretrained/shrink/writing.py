"""Write a stock checkpoint, a shard for each layer, under the names that its source uses."""

import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

from torch import Tensor

from quadroute.pretrained.model.checkpoint import EXPERT_NUMBER, Checkpoint, layer_of
from quadroute.pretrained.model.families import FAMILIES
from quadroute.pretrained.model.mixture import Mixture
from quadroute.pretrained.model.streaming import Stream
from quadroute.pretrained.model.weight_files import INDEX
from quadroute.pretrained.shrink.budget import Budget
from quadroute.pretrained.shrink.plan import Plan
from quadroute.pretrained.shrink.resuming import Tensors
from quadroute.pretrained.shrink.stages import Selection
from quadroute.runtime.output import write_text
from quadroute.runtime.progress import announce, track
from quadroute.runtime.tensor_files import save_tensors

_ALWAYS_COPIED = re.compile("token|vocab|tekken|template|generation")
_KEY_ON_EXPERTS = re.compile(rb'"\w*(expert|moe)\w*"\s*:')


def write_checkpoint(stream: Stream, budget: Budget, plan: Plan, folder: Path) -> None:
    """Every tensor of the source is carried over, whether or not transformers or we know it."""
    source, shards = stream.checkpoint, defaultdict(list)
    for key, name in source.names.items():
        shards[layer_of(name)].append(key)
    weight_map: dict[str, str] = {}
    total_size = 0
    for number, (index, keys) in enumerate(track(shards.items(), "Writing"), start=1):
        tensors = source.read_stored(keys)
        if index in source.moe_layers:
            layer = plan.layer(index)
            tensors = _keep_experts(source, tensors, layer.kept.cpu())
            if layer.repairs:
                _overlay(source, tensors, index, layer.apply(stream.mixture(stream.layer(index))))
        elif index in source.prediction_layers:
            tensors = _keep_experts(source, tensors, plan.workspace.get_stage(Selection, index).kept.cpu())
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_tensors(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    _copy_companions(source, folder)
    _write_json({"metadata": {"total_size": total_size}, "weight_map": weight_map}, folder / INDEX)
    _write_json(_settings(source, budget), folder / "config.json")


def _keep_experts(source: Checkpoint, tensors: Tensors, kept: Tensor) -> Tensors:
    """Renumber what is stored one tensor per expert, and slice what is stored as one for all."""
    places = {str(expert): str(place) for place, expert in enumerate(kept.tolist())}
    routed = re.compile(rf"\.{source.family.block}\.(experts|{source.family.router})\.")
    smaller = {}
    for key, tensor in tensors.items():
        if number := EXPERT_NUMBER.search(key):
            if number[0] in places:
                smaller[EXPERT_NUMBER.sub(places[number[0]], key)] = tensor
        elif routed.search(source.names[key]) and tensor.shape[:1] == (source.num_experts,):
            smaller[key] = tensor[kept]
        else:
            smaller[key] = tensor
    return smaller


def _overlay(source: Checkpoint, tensors: Tensors, index: int, repaired: Mixture) -> None:
    block = f"model.layers.{index}.{source.family.block}"
    for name, tensor in repaired.tensors(source.family).items():
        for key, part in source.as_stored(f"{block}.{name}", tensor).items():
            tensors[key].copy_(part)


def _settings(source: Checkpoint, budget: Budget) -> dict[str, object]:
    """The source's own JSON with new counts, so that whatever read that one can read this."""
    count_keys = {family.count_key for family in FAMILIES.values()} & source.settings.keys()
    top_k_keys = {"experts_per_token"} & source.settings.keys() | {"num_experts_per_tok"}
    # The remote code that `auto_map` names is not copied.
    settings = {key: value for key, value in source.settings.items() if key != "auto_map"}
    settings |= dict.fromkeys(count_keys or [source.family.count_key], budget.experts)
    return settings | dict.fromkeys(top_k_keys, budget.top_k)


def _copy_companions(source: Checkpoint, folder: Path) -> None:
    for path in source.companions:
        if path.name == "config.json" or path.name.endswith(".index.json"):
            continue
        # Such as Mistral's params.json. A runtime that preferred it would take the old counts.
        holds_settings = path.suffix == ".json" and not _ALWAYS_COPIED.search(path.name)
        if holds_settings and _KEY_ON_EXPERTS.search(path.read_bytes()):
            announce(f"Leaving out {path.name}, which describes the original's experts")
            continue
        target = folder / path.relative_to(source.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)


def _write_json(content: object, path: Path) -> None:
    write_text(path, json.dumps(content, indent=2, sort_keys=True) + "\n")
