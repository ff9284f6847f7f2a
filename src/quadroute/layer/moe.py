"""The mixture-of-experts layer: a router, its experts, and any shared experts."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from quadroute._compat import is_readable, reshape_as_own
from quadroute.layer.experts import Activation, Experts, FeedForward, product_dtype
from quadroute.layer.products import is_emulated
from quadroute.routers.base import Router
from quadroute.routers.routing import Routing, count_load
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_count

# On a CPU, giving an expert a product of its own costs about as much as this many multiplications.
_CALL_COST = 2**20
# Threads that share each product lose one part in this many, against threads that take an expert each.
_PACKED_LOSS = 10
# Reading an expert's weights takes about as long as multiplying this many rows by them.
_READ_COST = 16


class MoE(nn.Module):
    """`router.num_experts` feed-forward experts of width `hidden`, and `shared_experts` that all tokens use.

    `dispatch="fixed"` pads every expert to the routing's capacity, if it has one, and "packed" never pads.
    On a CPU, "auto" pads to the fullest expert's load where one batched product is then the quicker way.
    """

    def __init__(
        self,
        router: Router,
        hidden: int,
        *,
        activation: Activation = "swiglu",
        shared_experts: int = 0,
        dispatch: Literal["auto", "packed", "fixed"] = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(router, Router):
            raise TypeError(f"router must be an instance of quadroute.Router, got {router!r}")
        check_count("shared_experts", shared_experts, 0)
        check_choice("dispatch", dispatch, ("auto", "packed", "fixed"))
        self.router, self.dispatch = router, dispatch
        self.experts = Experts(router.num_experts, router.dim, hidden, activation=activation)
        self.shared = (
            FeedForward(router.dim, hidden * shared_experts, activation=activation)
            if shared_experts
            else None
        )

    def reset_parameters(self) -> None:
        for part in (self.router, self.experts, self.shared):
            if part is not None:
                part.reset_parameters()

    def forward(
        self,
        x: Tensor,
        token_ids: Tensor | None = None,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        routing: Routing | None = None,
    ) -> tuple[Tensor, Routing]:
        """The output, which is zero on padding, and the routing. A given `routing` is replayed."""
        if routing is None:
            routing = self.router(x, token_ids=token_ids, positions=positions, mask=mask)
        else:
            routing = self._replayed(routing, x, mask)
        picks = routing.experts.flatten(0, -2), routing.weights.flatten(0, -2)
        y = self.experts(x.flatten(0, -2), *picks, self._padded_rows(routing))
        if self.shared is not None:
            y = y + self.shared(Tokens.of(x, self.router.dim, None, None, mask).x)
        # FSDP hooks the output, and a view would lose that hook to the caller's `y += x`.
        return reshape_as_own(y, x.shape), routing

    def padding_share(self, routing: Routing) -> Tensor:
        """The share of the rows in the expert products that hold no token."""
        rows = self._padded_rows(routing)
        return (
            1 - routing.load.sum() / (rows * len(routing.load)) if rows else torch.zeros_like(routing.forced)
        )

    def _replayed(self, routing: Routing, x: Tensor, mask: Tensor | None) -> Routing:
        """A recorded routing, less the picks of tokens that are padding in this call."""
        if routing.experts.shape[:-1] != x.shape[:-1] or len(routing.load) != self.router.num_experts:
            raise ValueError(
                f"the routing is of {tuple(routing.experts.shape[:-1])} tokens and {len(routing.load)} "
                f"experts, but this call has {tuple(x.shape[:-1])} and {self.router.num_experts}"
            )
        experts, weights, count = routing.experts, routing.weights, self.router.num_experts
        real = Tokens.of(x, self.router.dim, None, None, mask).mask
        if real is not None:
            real = real.view(*x.shape[:-1], 1)
            experts, weights = experts.where(real, -1), weights.where(real, 0)
        # The caller may have edited the picks. An unknown expert is refused later, by name.
        load = count_load(experts.long().clamp(-1, count - 1), count)
        return replace(routing, experts=experts, weights=weights, load=load)

    def _padded_rows(self, routing: Routing) -> int | None:
        """The rows that each expert is padded to, or None to pack them."""
        if self.dispatch != "auto":
            return routing.capacity if self.dispatch == "fixed" else None
        down, count = self.experts.down, self.router.num_experts
        if not down.is_cpu or torch.compiler.is_exporting():  # A choice by size would fix an export's sizes.
            return routing.capacity
        if is_emulated(down, product_dtype(down)):  # Each expert is then multiplied by itself anyway.
            return None
        # A tracer cannot read the loads, so it pads to the capacity and takes all experts to be in use.
        rows, picks, used = routing.capacity, routing.experts.numel(), count
        if is_readable(routing.load):
            loads = routing.load.tolist()
            rows, picks, used = max(loads), sum(loads), count - loads.count(0)
        if rows is None:
            return None
        call = _CALL_COST // (down.shape[1] * down.shape[2])
        packed = picks + picks // _PACKED_LOSS + used * (_READ_COST + call)
        return rows if count * (rows + _READ_COST) <= packed else None
