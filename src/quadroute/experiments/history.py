"""Training statistics, summed on the device over a fixed number of spans of steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quadroute.layer.moe import MoE
from quadroute.routers.routing import Routing

FIGURES = (
    "loss",
    "auxiliary_loss",
    "dropped_fraction",
    "forced_fraction",
    "padding_share",
    "active_experts",
    "load_cv",
    "max_violation",
)
_SPANS = 50


def load_cv(load: Tensor) -> Tensor:
    """The standard deviation of (..., experts) loads over their mean."""
    return load.std(-1, correction=0) / load.mean(-1)


def max_violation(load: Tensor) -> Tensor:
    """(largest load - mean) / mean."""
    return load.amax(-1) / load.mean(-1) - 1


@torch.no_grad()
def step_statistics(loss: Tensor, moes: Sequence[MoE], routings: Sequence[Routing]) -> Tensor:
    """`FIGURES`, each averaged over layers, and then every layer's loads. The host does not wait."""
    if not routings:
        return torch.cat([loss[None], loss.new_zeros(len(FIGURES) - 1)])
    layers = [
        torch.stack(
            [routing.loss, routing.dropped, routing.forced, moe.padding_share(routing), _active(routing)]
        )
        for moe, routing in zip(moes, routings, strict=True)
    ]
    load = torch.stack([routing.load for routing in routings]).float()
    balance = torch.stack([load_cv(load), max_violation(load)])
    return torch.cat([loss[None], torch.stack(layers).mean(0), balance.mean(1), load.flatten()])


def _active(routing: Routing) -> Tensor:
    return (routing.experts >= 0).sum(-1, dtype=torch.float32).mean()


class History:
    """Each row of `sums` adds up the `step_statistics` of one span."""

    def __init__(self, steps: int, *, layers: int, experts: int, device: torch.device) -> None:
        self._steps, self._layers, self._experts = steps, layers, experts
        self._spans = min(steps, _SPANS)
        self.sums = torch.zeros(
            self._spans, len(FIGURES) + layers * experts, dtype=torch.float64, device=device
        )

    def add(self, step: int, statistics: Tensor) -> None:
        self.sums[step * self._spans // self._steps].add_(statistics)

    def abandon(self, step: int) -> None:
        """A run that stops at `step` has no figures from that step's span on."""
        self.sums[(step - 1) * self._spans // self._steps :] = torch.nan

    def means(self) -> dict[str, Any]:
        """Each of `FIGURES` over the whole run."""
        return dict(zip(FIGURES, (self.sums.sum(0) / self._steps).tolist(), strict=False))

    def curves(self) -> dict[str, list]:
        """The last step of each span, with the span's mean figures and its (layers, experts) mean loads."""
        ends = -(-torch.arange(self._spans + 1) * self._steps // self._spans)
        means = self.sums.cpu() / ends.diff()[:, None]
        figures = dict(zip(FIGURES, means.round(decimals=5).T.tolist(), strict=False))
        load = means[:, len(FIGURES) :].reshape(self._spans, self._layers, self._experts)
        return {"step": ends[1:].tolist(), **figures, "load": load.round(decimals=1).tolist()}
