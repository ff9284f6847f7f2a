"""How many tokens of each window go to each expert."""

from dataclasses import dataclass

import torch
from numpy.typing import NDArray
from torch import Tensor

from quadroute.pretrained.calibration.splits import TextOptions, windows_to_route
from quadroute.pretrained.model.batches import Batches
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.streaming import Edit, MoELayer, Stream, unedited
from quadroute.runtime import processes
from quadroute.text.sources import Text, find_sources


@dataclass(frozen=True)
class ExpertLoads:
    counts: NDArray  # (windows, MoE layers, experts)
    layers: list[int]  # the numbers of the MoE layers
    total_layers: int
    groups: int
    top_k: int


def record_loads(
    checkpoint: Checkpoint,
    text: Text | None,
    *,
    column: str | None = None,
    tokens: int,
    seed: int = 0,
    device: torch.device,
) -> ExpertLoads:
    """Route about `tokens` tokens of `text`, or with None, of text that the model writes."""
    options = TextOptions(text=find_sources(text, column), column=column, tokens=tokens, seed=seed)
    windows = windows_to_route(checkpoint, options, device)
    stream = Stream(checkpoint, device)
    counts = count_loads(stream, Batches.of(windows, device)).numpy()
    return ExpertLoads(counts, checkpoint.moe_layers, len(stream), checkpoint.groups, checkpoint.top_k)


@torch.no_grad()
def count_loads(stream: Stream, batches: Batches, edit: Edit = unedited) -> Tensor:
    """(windows, MoE layers, experts)."""
    loads = []

    def visit(layer: MoELayer) -> Tensor:
        loads.append(window_loads(layer, batches))
        return layer.finish()

    stream.walk(batches, "Counting loads", visit, edit=edit)
    return torch.stack(loads, 1)


def window_loads(layer: MoELayer, batches: Batches) -> Tensor:
    """(windows, experts), over all processes and on the CPU. Windows of one document are side by side."""
    gate, windows = layer.mixture.gate, len(batches.window_sources)
    experts = gate.choose(gate.logits(layer.inputs[batches.real]), gate.top_k)
    cells = batches.window[batches.real, None] * gate.num_experts + experts
    counts = processes.summed(cells.flatten().bincount(minlength=windows * gate.num_experts))
    return counts.view(windows, -1)[batches.window_sources.argsort(stable=True)].cpu()
