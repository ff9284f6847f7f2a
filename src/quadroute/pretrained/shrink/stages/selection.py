"""Keep the experts that a layer would miss most, and set its top-k."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quadroute.pretrained.measure.overlap import Overlap
from quadroute.pretrained.measure.removal import dwindle, remove_cheapest, rerouted_error
from quadroute.pretrained.model.gate import Gate
from quadroute.pretrained.model.mixture import Mixture
from quadroute.pretrained.shrink.budget import Budget
from quadroute.pretrained.shrink.stages.base import Routes, Stage


@dataclass(frozen=True)
class Selection(Stage):
    name = "selection"
    title = "choose experts, set top-k"
    kept: Tensor  # the original's numbers, rising
    top_k: Tensor  # one number

    @classmethod
    def fit(cls, overlap: Overlap, gate: Gate, budget: Budget) -> tuple[Self, Routes]:
        kept = choose_experts(overlap, replace(gate, top_k=budget.top_k), budget.experts)
        return cls(kept, torch.tensor(budget.top_k)), Routes.plain(overlap, gate, kept, budget.top_k)

    @classmethod
    def busiest(cls, load: Tensor, groups: int, budget: Budget) -> Self:
        """The most used experts, an equal number from each group."""
        experts = torch.arange(len(load), device=load.device).view(groups, -1)
        kept = experts.gather(1, load.view(groups, -1).topk(budget.experts // groups).indices)
        return cls(kept.flatten().sort().values, torch.tensor(budget.top_k))

    def apply(self, mixture: Mixture) -> Mixture:
        return mixture.keep(self.kept, int(self.top_k))


def choose_experts(overlap: Overlap, gate: Gate, count: int) -> Tensor:
    """The indices of `count` experts: a greedy pass, then a second chance for each one that it removed."""
    *_, alive = dwindle(overlap, gate, count)
    error = rerouted_error(overlap, gate, alive)
    for expert in (~alive).nonzero():
        swapped = remove_cheapest(overlap, gate, alive.index_fill(0, expert, True))
        if not swapped.equal(alive) and (lower := rerouted_error(overlap, gate, swapped)) < error:
            alive, error = swapped, lower
    return alive.nonzero()[:, 0]
