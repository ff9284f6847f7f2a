"""A quadroute router in the place of `router` in torchtitan's MoE. Importing this needs torchtitan."""

from typing import Any

import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.models.base.module import Module
from torchtitan.models.common.moe.sharding import router_gate_sharding_config

from quadroute.layer.auxiliary_loss import carry_loss
from quadroute.routers.base import Router


def swap_router(moe: Any, router: Router) -> None:
    """Put `router` into a torchtitan `MoE`, and turn off that layer's own balancing bias."""
    old = moe.router
    if old._parallelized:  # FSDP would not know the new router, and each rank would train its own.
        raise ValueError("swap the router before torchtitan parallelizes the model")
    if (router.num_experts, router.top_k) != (old.num_experts, old.top_k):
        raise ValueError(
            f"this MoE uses {old.top_k} of {old.num_experts} experts, "
            f"but the router picks {router.top_k} of {router.num_experts}"
        )
    device = old.tokens_per_expert_E.device
    moe.router = TitanRouter(router, scale=old.route_scale).to(device).train(moe.training)
    moe.load_balance_coeff = moe.expert_bias_E = None


class TitanRouter(Module):
    """Takes and returns what torchtitan's routers do. Its MoE passes `token_ids` and `positions` on to it."""

    def __init__(self, router: Router, *, scale: float = 1.0) -> None:
        super().__init__()
        self.router, self.route_scale = router, scale
        self.num_experts, self.top_k = router.num_experts, router.top_k
        # The MoE reads its device from this. Loads are counted by `update_balance`.
        self.register_buffer("tokens_per_expert_E", torch.zeros(router.num_experts), persistent=False)

    def init_states(self, *, buffer_device: torch.device | None = None) -> None:
        self.router.reset_parameters()
        self.get_buffer("tokens_per_expert_E").zero_()

    def _parallelize(self, context: Any) -> None:
        """Mark the router's parameters as torchtitan marks its own gate's. Its FSDP takes no others."""
        self._parallelized, layout = True, router_gate_sharding_config().state_shardings["weight"]
        module: Any
        for module in self.router.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                Module._spmd_distribute_state(module, context, name, parameter, layout, is_param=True)

    def forward(
        self,
        x: Tensor,
        expert_bias: Tensor | None = None,
        *,
        padding_mask_T: Tensor | None = None,
        aux_loss_denominator: Tensor | None = None,
        token_ids: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """(T, k) weights, (T, k) experts and their (T, E) map. `padding_mask_T` is True on padding."""
        mask = None if padding_mask_T is None else ~padding_mask_T
        # torchtitan recomputes a block without its random state, so the first routes must be kept.
        route = remat.region(self._route, self.remat_region_name("routing_decision"), recompute=False)
        results = route(x, token_ids, positions, mask, aux_loss_denominator)
        remat.recompute_needs_tensor(*results)
        return results

    def _route(
        self,
        x: Tensor,
        token_ids: Tensor | None,
        positions: Tensor | None,
        mask: Tensor | None,
        step_tokens: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        routing = self.router(x, token_ids=token_ids, positions=positions, mask=mask)
        share = routing.loss.new_ones(())
        if step_tokens is not None:
            share = (x.shape[0] if mask is None else mask.sum()) / step_tokens.clamp(min=1)
        weights = carry_loss(routing.weights, routing.loss, share) * self.route_scale
        experts = _filled(routing.experts, self.num_experts)
        used = experts.new_zeros(x.shape[0], self.num_experts, dtype=torch.bool).scatter_(1, experts, True)
        return weights, experts, used


def _filled(experts: Tensor, num_experts: int) -> Tensor:
    """Give empty slots, at weight zero, experts that their token lacks: torchtitan dispatches every slot.

    They are taken in rotation, so that padding does not pile onto one expert.
    """
    count, top_k = experts.shape
    steps = torch.arange(min(2 * top_k, num_experts), device=experts.device)
    offered = (torch.arange(count, device=experts.device)[:, None] * top_k + steps) % num_experts
    taken = (offered[:, :, None] == experts[:, None]).any(-1)
    free = offered.gather(1, taken.byte().argsort(dim=1, stable=True))
    empty = experts < 0
    return experts.where(~empty, free.gather(1, (empty.cumsum(1) - 1).clamp(min=0)))
