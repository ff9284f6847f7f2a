"""The split experts of a `quadroute.MoE`, whose router may promise a capacity for each expert."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from quadroute._compat import assert_on_device
from quadroute.layer.dispatch import Layout
from quadroute.layer.experts import Experts, product_dtype
from quadroute.layer.moe import MoE
from quadroute.layer.parallel.exchange import REFUSED, all_to_all, from_experts, to_experts
from quadroute.layer.parallel.experts import Options, SplitExperts, weigh_and_combine
from quadroute.routers.base import Router

_ROW_MULTIPLE = 8


class SeatedExperts(SplitExperts):
    """With a capacity, every expert gets the same rows from every rank, so no counts are exchanged."""

    def __init__(self, layer: MoE, mesh: DeviceMesh, options: Options) -> None:
        super().__init__(layer.experts, mesh, options)
        self._may_pad = bool(options.max_tokens and not options.redundant and not options.capacity_factor)
        # A partial, so that the router does not become a child with entries in the state dict.
        self._find_seats: Callable[[Tensor], int] = partial(_seats, layer.router, options.max_tokens or 0)
        self._seats: int | None = None

    reset_parameters = Experts.reset_parameters

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, capacity: int | None = None) -> Tensor:
        """As `Experts.forward`."""
        x, picks, group = x.to(product_dtype(x)), experts.long(), self.mesh.get_group()
        if capacity is None or not (self.training and self._may_pad):
            return super().forward(x, picks, weights)
        seats = self._seats = self._seats or self._find_seats(x)
        if self._is_too_long(picks) or capacity >= seats:
            # The other ranks are waiting in this exchange. Ones in the spare rows make them raise too.
            all_to_all(x.new_ones(self.num_experts * seats, x.shape[1]), None, None, group)
            raise self._too_long_error(picks)
        layout = Layout.of(picks, self.num_experts, seats)
        rows = to_experts(layout.dispatch(x), None, None, group)
        blocks = rows.view(group.size(), -1, seats, x.shape[1])
        assert_on_device((blocks[:, 0, -1, 0] == 0).all(), REFUSED)
        slots = torch.arange(len(rows), device=x.device) // seats % blocks.shape[1]
        done = self._compute(self._home_weights(x.dtype), rows, slots, weights.dtype, group.size() * seats)
        return weigh_and_combine(layout, from_experts(done, None, None, group), weights)


@torch.no_grad()
def _seats(router: Router, max_tokens: int, like: Tensor) -> int:
    """An expert's rows: the router's capacity at `max_tokens`, and at least one that is always zero."""
    ids = like.new_zeros(max_tokens, dtype=torch.int64)
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        capacity = router(like.new_zeros(max_tokens, router.dim), token_ids=ids).capacity or max_tokens
    return (capacity // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE
