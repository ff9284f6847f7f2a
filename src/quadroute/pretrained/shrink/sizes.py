"""Parameter counts, and the disk and memory that a run needs, from the tensors' headers alone."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from quadroute.pretrained.model.checkpoint import Checkpoint, layer_of
from quadroute.pretrained.shrink.budget import Budget
from quadroute.runtime.device import GIB
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import nearest_existing

_RUNTIME = 0.7 * GIB  # Python, torch, transformers and the solver's kernels


@dataclass(frozen=True)
class Size:
    experts: int
    top_k: int
    parameters: int
    active_parameters: int  # those that one token meets, the embedding included


@dataclass(frozen=True)
class Needs:
    """Estimated bytes, at their peak."""

    disk: int
    memory: int


def size_of(checkpoint: Checkpoint, budget: Budget) -> Size:
    family, parameters, active = checkpoint.family, 0.0, 0.0
    for key, entry in checkpoint.entries.items():
        name = checkpoint.names[key]
        is_expert, is_router = (f".{family.block}.{part}." in name for part in ("experts", family.router))
        kept = entry.size * (budget.experts / checkpoint.num_experts if is_expert or is_router else 1)
        parameters += kept
        if (layer_of(name) or 0) < checkpoint.config.num_hidden_layers:
            active += kept * (budget.top_k / budget.experts if is_expert else 1)
    return Size(budget.experts, budget.top_k, round(parameters), round(active))


def needs_of(checkpoint: Checkpoint, budget: Budget, tokens: int) -> Needs:
    config, itemsize = checkpoint.config, checkpoint.dtype.itemsize
    layers: dict[int | None, int] = {}
    for key, entry in checkpoint.entries.items():
        index = layer_of(checkpoint.names[key])
        layers[index] = layers.get(index, 0) + entry.size * itemsize
    ends = layers.pop(None)
    neurons = getattr(config, "moe_intermediate_size", config.intermediate_size)
    down = budget.experts * neurons * config.hidden_size
    hidden = tokens * config.hidden_size * itemsize

    solver = 4 * (7 * down + 2 * budget.experts * neurons**2)
    activations = 10 * hidden + tokens * budget.top_k * neurons * itemsize
    memory = _RUNTIME + ends + 3 * max(layers.values()) + solver + activations
    # The workspace holds the original's hidden states and the refitted matrices of every layer.
    work = config.num_hidden_layers * (hidden + down * itemsize) + 2 * hidden
    return Needs(size_of(checkpoint, budget).parameters * itemsize + work, round(memory))


def check_disk(needed: int, workspace: Path) -> None:
    """What an interrupted run has already written counts toward the need."""
    written = sum(path.stat().st_size for path in workspace.rglob("*") if path.is_file())
    nearest = nearest_existing(workspace)
    free = shutil.disk_usage(nearest).free
    if needed - written > free:
        raise InputError(
            f"this run needs {(needed - written) / GIB:.2f} GiB of disk in {nearest}, "
            f"and {free / GIB:.2f} GiB is free"
        )
