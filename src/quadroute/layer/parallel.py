"""Expert parallelism: each rank keeps some of a layer's experts, and tokens travel to them and back."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.functional import pad

from quadroute.layer.dispatch import Layout
from quadroute.layer.experts import Experts, product_dtype
from quadroute.layer.moe import MoE
from quadroute.routers.base import Router
from quadroute.runtime.errors import check_range

_ROW_MULTIPLE = 8
_REFUSED = "another rank's batch is past max_tokens"


def split_experts(
    model: nn.Module, *, max_tokens: int | None = None, mesh: DeviceMesh | None = None
) -> set[nn.Parameter]:
    """Share out the experts of every `MoE` in `model` among the ranks of `mesh` (by default, all).

    `max_tokens` is the most tokens, padding included, in one rank's training batch. With it, routers
    with a capacity exchange no sizes. Returns the experts' parameters, for `fully_shard`'s `ignored_params`.
    """
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers or any(isinstance(layer.experts, SplitExperts) for layer in layers):
        raise ValueError(
            f"this {type(model).__name__} holds no quadroute.MoE, or its experts are already split"
        )
    mesh = _whole_world(layers[0].experts.up) if mesh is None else mesh
    _check_plan([layer.router.num_experts for layer in layers], max_tokens, mesh)
    for layer in layers:
        split = SplitExperts(layer.experts, layer.router, mesh, max_tokens).train(layer.training)
        layer.experts, layer.dispatch = split, "fixed"  # type: ignore[assignment]
    split_parameters = {parameter for layer in layers for parameter in layer.experts.parameters()}
    # DDP would otherwise average different experts together.
    names = [name for name, parameter in model.named_parameters() if parameter in split_parameters]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return split_parameters


def _whole_world(example: Tensor) -> DeviceMesh:
    if not dist.is_initialized():
        raise ValueError(
            "split_experts needs a process group; call torch.distributed.init_process_group first"
        )
    if example.is_meta:
        raise ValueError("pass mesh= to split a model that is on the meta device")
    return init_device_mesh(example.device.type, (dist.get_world_size(),))


def _check_plan(counts: list[int], max_tokens: int | None, mesh: DeviceMesh) -> None:
    """Every rank sees every rank's plan, so that all of them raise or none does."""
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one dimension, such as mesh["ep"]; got {mesh.ndim}')
    plans: list[Any] = [None] * mesh.size()
    dist.all_gather_object(plans, (counts, max_tokens), group=mesh.get_group())
    if any(plan != plans[0] for plan in plans):
        raise ValueError(f"all ranks must have the same (experts in each layer, max_tokens), got {plans}")
    if uneven := [count for count in counts if count % mesh.size()]:
        raise ValueError(f"{uneven[0]} experts do not divide among {mesh.size()} ranks")
    if max_tokens is not None:
        check_range("max_tokens", max_tokens, 1)


class SplitExperts(nn.Module):
    """`Experts` whose `up` and `down` are DTensors, sharded by expert.

    Their gradients are the mean over the ranks' losses, as DDP's and FSDP's are.
    """

    def __init__(self, whole: Experts, router: Router, mesh: DeviceMesh, max_tokens: int | None) -> None:
        super().__init__()
        self.num_experts, self.mesh, self.max_tokens = whole.num_experts, mesh, max_tokens
        for name, matrices in whole.named_parameters():
            shards = distribute_tensor(matrices.detach(), mesh, [Shard(0)])
            self.register_parameter(name, nn.Parameter(shards, matrices.requires_grad))
        with torch.device("meta"):
            shape = self.num_experts // mesh.size(), router.dim, whole.down.shape[1]
            local = Experts(*shape, activation="swiglu" if whole.gated else "gelu")
        # Partials, so that neither module becomes a child with entries in the state dict.
        self._call_local = partial(torch.func.functional_call, local)
        self._find_seats: Callable[[Tensor], int] = partial(_seats, router, max_tokens or 0)
        self._seats: int | None = None

    reset_parameters = Experts.reset_parameters

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor, capacity: int | None = None) -> Tensor:
        """As `Experts.forward`. Every rank of the mesh must call it, even with no tokens."""
        x, experts = x.to(product_dtype(x)), experts.long()
        limit = self.max_tokens if self.training else None
        seats = None
        if limit is not None and capacity is not None:
            seats = self._seats = self._seats or self._find_seats(x)
        if limit is not None and (len(x) > limit or (seats and (capacity or 0) >= seats)):
            self._refuse(x, seats)
            raise ValueError(
                f"this rank's batch of {len(x):,} tokens needs more room than max_tokens={limit:,}"
            )
        layout = Layout.of(experts, self.num_experts, seats)
        rows = layout.dispatch(x)
        rows = self._visit_equal(rows, seats) if seats else self._visit_sized(rows, layout)
        # Weights stay at home, which saves sending them out and their gradients back.
        gates = Layout(layout.slots, layout.places.view(-1, 1), layout.ends).dispatch(weights.reshape(-1, 1))
        return layout.combine((rows * gates).to(rows.dtype))

    def _visit_equal(self, rows: Tensor, seats: int) -> Tensor:
        """Every expert gets `seats` rows from every rank, so all shapes are known beforehand."""
        ranks = self.mesh.size()
        arrived = _Exchange.apply(rows, None, None, self.mesh.get_group(), ranks)
        blocks = arrived.view(ranks, -1, seats, rows.shape[1])
        # A check that does not make a GPU's host wait.
        torch._assert_async((blocks[:, 0, -1, 0] == 0).all(), _REFUSED)
        owners = torch.arange(len(rows), device=rows.device) // seats % blocks.shape[1]
        done = self._run_local(arrived, owners, ranks * seats)
        return _Exchange.apply(done, None, None, self.mesh.get_group(), 1 / ranks)

    def _visit_sized(self, rows: Tensor, layout: Layout) -> Tensor:
        """Exchange the number of rows for each expert, wait for them, and then send just those rows."""
        assert layout.ends is not None
        ranks, group = self.mesh.size(), self.mesh.get_group()
        outgoing = layout.ends.diff(prepend=layout.ends.new_zeros(1))
        incoming = _all_to_all(outgoing, None, None, group)
        sent, received = torch.stack([outgoing, incoming]).view(2, ranks, -1).sum(2).tolist()
        if min(received) < 0:
            raise RuntimeError(_REFUSED)
        arrived = _Exchange.apply(rows[: sum(sent)], sent, received, group, ranks)
        owners = torch.arange(self.num_experts, device=rows.device) % (self.num_experts // ranks)
        done = self._run_local(arrived, owners.repeat_interleave(incoming, output_size=len(arrived)), None)
        back = _Exchange.apply(done, received, sent, group, 1 / ranks)
        return back if len(back) == len(rows) else pad(back, (0, 0, 0, len(rows) - len(back)))

    def _run_local(self, rows: Tensor, owners: Tensor, capacity: int | None) -> Tensor:
        matrices = {name: getattr(self, name).to_local().to(rows.dtype) for name in ("up", "down")}
        ones = rows.new_ones(len(rows), 1, dtype=torch.float32)
        return self._call_local(matrices, (rows, owners[:, None], ones, capacity))

    def _refuse(self, x: Tensor, seats: int | None) -> None:
        """Join the exchange that the other ranks are waiting in, with a message that makes them raise too."""
        if seats:
            message = x.new_ones(self.num_experts * seats, x.shape[1])
        else:
            message = x.new_full((self.num_experts,), -1, dtype=torch.int32)
        _all_to_all(message, None, None, self.mesh.get_group())


@torch.no_grad()
def _seats(router: Router, max_tokens: int, like: Tensor) -> int:
    """An expert's rows: the router's capacity at `max_tokens`, and at least one that is always zero."""
    ids = like.new_zeros(max_tokens, dtype=torch.int64)
    with torch.random.fork_rng([like.device] if like.is_cuda else []):
        capacity = router(like.new_zeros(max_tokens, router.dim), token_ids=ids).capacity or max_tokens
    return (capacity // _ROW_MULTIPLE + 1) * _ROW_MULTIPLE


def _all_to_all(rows: Tensor, sent: list[int] | None, received: list[int] | None, group: Any) -> Tensor:
    arrived = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient is scaled: down on its way to the experts, and up on its way home."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: Any, received: Any, group: Any, scale: float) -> Tensor:
        ctx.reverse, ctx.scale = (received, sent, group), scale
        return _all_to_all(rows, sent, received, group)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradient, *ctx.reverse).mul_(ctx.scale), None, None, None, None
