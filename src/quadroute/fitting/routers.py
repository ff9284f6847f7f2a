"""Fitted routers. Each wraps the trained router, and shares every token's total gate among other experts."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from quadroute.layer.moe import MoE
from quadroute.routers.base import Router
from quadroute.routers.routing import Routing, count_load

# An expert that a token was forced to may have no probability at all.
_LEAST_PREFERENCE = 1e-6


class FittedRouter(nn.Module):
    """Called like any router. `base` goes on learning and balancing, but its capacity no longer holds."""

    def __init__(self, base: Router, top_k: int) -> None:
        super().__init__()
        self.base, self.num_experts, self.top_k = base, base.num_experts, top_k
        self.training = base.training

    @property
    def flops_per_token(self) -> int:
        return self.base.flops_per_token

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Routing:
        routing = self.base(x, token_ids=token_ids, positions=positions, mask=mask)
        with torch.autocast(x.device.type, enabled=False):
            experts, weights = self.reroute(routing)
        load = count_load(experts, self.num_experts)
        return replace(
            routing, experts=experts, weights=weights.to(routing.weights.dtype), load=load, capacity=None
        )

    def reroute(self, routing: Routing) -> tuple[Tensor, Tensor]:
        """New experts and weights, each (..., top_k)."""
        raise NotImplementedError


class ColumnRouter(FittedRouter):
    """Picks the largest entries of ZW, for the base's probabilities Z and the (E, E) `mixing` matrix W."""

    mixing: Tensor

    def __init__(self, base: Router, mixing: Tensor) -> None:
        super().__init__(base, base.top_k)
        self.register_buffer("mixing", mixing.float().contiguous())

    @property
    def flops_per_token(self) -> int:
        return self.base.flops_per_token + 2 * self.num_experts**2

    def reroute(self, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = ranked_preferences(routing) @ self.mixing.float()
        scores, experts = scores.view(*routing.experts.shape[:-1], self.num_experts).topk(self.top_k)
        # A token keeps its count of experts, so padding stays unrouted and a sparse router stays sparse.
        filled = torch.arange(self.top_k, device=experts.device) < (routing.experts >= 0).sum(
            -1, keepdim=True
        )
        return experts.where(filled, -1), _gate(routing) * shares(scores.where(filled, 0))


class GroupRouter(FittedRouter):
    """Row g of `group_experts` and `group_shares` is group g's mixture; with none, routes stay."""

    group_experts: Tensor
    group_shares: Tensor

    def __init__(self, base: Router, group_experts: Tensor, group_shares: Tensor) -> None:
        super().__init__(base, group_experts.shape[1])
        self.register_buffer("group_experts", group_experts)
        self.register_buffer("group_shares", group_shares)

    @classmethod
    def from_mixtures(cls, base: Router, keys: Tensor, mixtures: Tensor, max_active: int) -> "GroupRouter":
        """`mixtures` is (groups, E), with at most `max_active` weights above zero in a row."""
        size = (base.num_experts * (base.num_experts if base.top_k > 1 else 1), max_active)
        table = torch.full(size, -1, device=keys.device), torch.zeros(size, device=keys.device)
        weights, experts = mixtures.float().topk(max_active)
        table[0][keys], table[1][keys] = experts.where(weights > 0, -1), weights
        return cls(base, *table)

    def reroute(self, routing: Routing) -> tuple[Tensor, Tensor]:
        keys = group_keys(routing.experts, routing.weights, self.num_experts)
        experts, wider = self.group_experts[keys], (0, self.top_k - self.base.top_k)
        fitted = (experts[..., :1] >= 0) & (routing.experts >= 0).any(-1, keepdim=True)
        return (
            experts.where(fitted, nn.functional.pad(routing.experts, wider, value=-1)),
            (_gate(routing) * self.group_shares[keys]).where(
                fitted, nn.functional.pad(routing.weights, wider)
            ),
        )


def ranked_preferences(routing: Routing) -> Tensor:
    """Z: the router's (tokens, E) probabilities, in an order that agrees with its choice.

    A load term can pass over the likeliest expert. Its probability is then mirrored to below that of the
    chosen ones, so that W = I routes exactly as the base does.
    """
    preferences, chosen = routing.preferences().float(), routing.dense() > 0
    preferences = preferences.clamp_min(_LEAST_PREFERENCE).where(chosen, preferences)
    least = preferences.where(chosen, 1).amin(1, keepdim=True)
    return preferences.where(chosen | (preferences <= least), least**2 / preferences.maximum(least))


def group_keys(experts: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """Each token's group: its heaviest expert and, if it has one, its second."""
    heaviest = experts.gather(-1, weights.topk(min(2, experts.shape[-1])).indices).long()
    first, second = heaviest[..., 0].clamp_min(0), heaviest[..., -1]
    return first if experts.shape[-1] == 1 else first * num_experts + second.where(second >= 0, first)


def shares(weights: Tensor) -> Tensor:
    """Weights scaled to sum to one; a row of zeros stays so."""
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-12)


def _gate(routing: Routing) -> Tensor:
    return routing.weights.float().sum(-1, keepdim=True)


def base_router(router: nn.Module) -> Router:
    """The trained router, from under any fit."""
    return router.base if isinstance(router, FittedRouter) else router  # type: ignore[return-value]


def install(moe: MoE, router: nn.Module) -> None:
    """Make `router`, fitted or not, the one that `moe` calls."""
    moe.add_module("router", router)


def load_fitted(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`model.load_state_dict(state)`, after giving each MoE the kind of fitted router that `state` holds."""
    for name, moe in list(model.named_modules()):
        if isinstance(moe, MoE):
            install(moe, _saved_router(moe, state, f"{name}.router." if name else "router."))
    model.load_state_dict(state)


def _saved_router(moe: MoE, state: Mapping[str, Tensor], prefix: str) -> nn.Module:
    base, device = base_router(moe.router), next(moe.experts.parameters()).device
    if f"{prefix}mixing" in state:
        return ColumnRouter(base, state[f"{prefix}mixing"].to(device, copy=True))
    if f"{prefix}group_experts" in state:
        return GroupRouter(
            base, *(state[f"{prefix}group_{part}"].to(device, copy=True) for part in ("experts", "shares"))
        )
    return base
