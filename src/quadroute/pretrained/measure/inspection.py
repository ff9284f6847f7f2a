"""What each layer's router does with a text, and what each smaller budget would cost that layer."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from quadroute.pretrained.measure.loads import window_loads
from quadroute.pretrained.measure.overlap import Overlap, candidates_needed, sum_by_pair
from quadroute.pretrained.measure.ranks import even_order, max_violation, rank_loads
from quadroute.pretrained.measure.removal import dwindle, rerouted_error
from quadroute.pretrained.measure.sample import pooled_overlap, sample_positions
from quadroute.pretrained.model.batches import Batches
from quadroute.pretrained.model.gate import Gate
from quadroute.pretrained.model.streaming import MoELayer, Stream

_PAIRS = 5
# Added to a pair's count of shared tokens, so that a pair which met a few times does not top the list.
_PRIOR_MEETINGS = 16


@dataclass(frozen=True)
class Pair:
    first: int
    second: int
    similarity: float  # the mean cosine of their outputs, on tokens for which both rank high


@dataclass(frozen=True)
class LayerProfile:
    """Errors are relative squared errors of this layer's output alone, before any repair."""

    index: int
    load: list[int]
    max_violation: float
    unreached: list[int]
    overlaps: list[Pair]
    similarity: list[list[float]]
    top_k_errors: dict[int, float]
    expert_errors: dict[int, float]
    rank_load: list[int] | None
    reordered_rank_load: list[int] | None


@dataclass(frozen=True)
class Inspection:
    model: str
    folder: Path
    experts: int
    top_k: int
    tokens: int
    layers: list[LayerProfile]


@torch.no_grad()
def profile_layers(stream: Stream, batches: Batches, ranks: int | None) -> list[LayerProfile]:
    counts = stream.checkpoint.expert_counts(stream.checkpoint.top_k)
    positions, profiles = sample_positions(batches, batches.real), []

    def visit(layer: MoELayer) -> Tensor:
        gate, sample = layer.mixture.gate, layer.at(positions)
        output = layer.finish()
        overlap = pooled_overlap(sample, candidates_needed(gate, max(gate.num_experts // 2, 1), gate.top_k))
        profiles.append(
            _profile(layer.index, gate, overlap, window_loads(layer, batches).sum(0), counts, ranks)
        )
        return output

    stream.walk(batches, "Inspecting", visit)
    return profiles


def _profile(
    index: int, gate: Gate, overlap: Overlap, load: Tensor, counts: range, parts: int | None
) -> LayerProfile:
    similarity = _similarity(overlap)
    masks = {int(alive.sum()): alive for alive in dwindle(overlap, gate, counts[0])}
    everyone = masks[gate.num_experts]
    order = even_order(load.numpy(), parts or 1, gate.groups)
    return LayerProfile(
        index=index,
        load=load.tolist(),
        max_violation=max_violation(load.numpy()),
        unreached=(load == 0).nonzero()[:, 0].tolist(),
        overlaps=_closest_pairs(similarity),
        similarity=similarity.round(decimals=3).tolist(),
        top_k_errors={
            k: rerouted_error(overlap, replace(gate, top_k=k), everyone) for k in range(1, gate.top_k + 1)
        },
        expert_errors={count: rerouted_error(overlap, gate, masks[count]) for count in counts},
        rank_load=rank_loads(load.numpy(), parts).tolist() if parts else None,
        reordered_rank_load=rank_loads(load[order].numpy(), parts).tolist() if parts else None,
    )


def _similarity(overlap: Overlap) -> Tensor:
    gram = overlap.gram[:, :-1, :-1]
    experts = overlap.slots.argsort(dim=1)[:, : gram.shape[1]]
    norms = gram.diagonal(dim1=1, dim2=2).sqrt()
    cosines = (gram / norms[:, :, None] / norms[:, None]).nan_to_num(0, 0, 0)
    totals, meetings = (
        sum_by_pair(v, experts, overlap.slots.shape[1]) for v in (cosines, torch.ones_like(cosines))
    )
    return (totals / (meetings + _PRIOR_MEETINGS)).fill_diagonal_(0).cpu()


def _closest_pairs(similarity: Tensor) -> list[Pair]:
    first, second = torch.triu_indices(len(similarity), len(similarity), offset=1)
    best = similarity[first, second].argsort(descending=True)[:_PAIRS]
    return [Pair(int(first[i]), int(second[i]), float(similarity[first[i], second[i]])) for i in best]
