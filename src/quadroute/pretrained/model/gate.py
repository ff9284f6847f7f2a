"""The routing rule of every family, in a form that can leave experts out."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quadroute.pretrained.model.families import Family


@dataclass(frozen=True, kw_only=True)
class Gate:
    """A pretrained router. It routes as the family's own does, which the tests check."""

    weight: Tensor  # (experts, width)
    bias: Tensor | None
    top_k: int
    sigmoid: bool
    renormalised: bool
    groups: int
    top_groups: int
    scale: float

    @classmethod
    def of(cls, router: Any, family: Family, config: Any) -> "Gate":
        groups, top_groups = family.groups(config)
        return cls(
            weight=router.weight,
            bias=getattr(router, family.bias) if family.bias else None,
            top_k=config.num_experts_per_tok,
            sigmoid=family.sigmoid,
            renormalised=family.renormalised(config),
            groups=groups,
            top_groups=top_groups,
            scale=config.routed_scaling_factor if family.sigmoid else 1.0,
        )

    @property
    def num_experts(self) -> int:
        return len(self.weight)

    def keep(self, experts: Tensor, top_k: int) -> "Gate":
        bias = None if self.bias is None else self.bias[experts]
        return replace(self, weight=self.weight[experts], bias=bias, top_k=top_k)

    def logits(self, x: Tensor) -> Tensor:
        """(tokens, experts) in float32. The functions below take -inf to mean a removed expert."""
        if self.sigmoid:
            return x.float() @ self.weight.float().T
        return torch.nn.functional.linear(x, self.weight, self.bias).float()

    def preference(self, logits: Tensor) -> Tensor:
        """What experts are ranked by, before groups have their say."""
        if not self.sigmoid or self.bias is None:
            return logits
        return (logits.sigmoid() + self.bias).masked_fill(logits.isneginf(), -torch.inf)

    def choose(self, logits: Tensor, count: int) -> Tensor:
        """Each token's `count` best experts, best first."""
        scores = self.preference(logits)
        if self.top_groups < self.groups:
            grouped = scores.unflatten(1, (self.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(self.top_groups).indices
            closed = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, False)
            scores = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
        return scores.topk(count).indices

    def scores(self, logits: Tensor) -> Tensor:
        """Each expert's weight before any renormalising."""
        return logits.sigmoid() if self.sigmoid else logits.softmax(-1)

    def weights(self, chosen_scores: Tensor) -> Tensor:
        if self.renormalised:
            chosen_scores = chosen_scores / (chosen_scores.sum(-1, keepdim=True) + 1e-20)
        return chosen_scores * self.scale

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Experts and weights, both (tokens, top_k)."""
        experts = self.choose(logits, self.top_k)
        return experts, self.weights(self.scores(logits).gather(1, experts))

    def jacobian(self, chosen_scores: Tensor) -> Tensor:
        """(tokens, j, i): how the weight of a token's i-th expert moves with the logit of its j-th."""
        weights = self.weights(chosen_scores)
        slopes = torch.diag_embed(weights)
        if self.renormalised or not self.sigmoid:
            slopes -= weights[:, :, None] * weights[:, None] / self.scale
        return slopes * (1 - chosen_scores[:, :, None]) if self.sigmoid else slopes

    def load(self, x: Tensor) -> Tensor:
        """How many of the tokens go to each expert."""
        return torch.bincount(self.choose(self.logits(x), self.top_k).flatten(), minlength=self.num_experts)
