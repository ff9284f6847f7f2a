"""A layer's experts, shared out among ranks. They may be ours or transformers', and behind any router."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from quadroute.layer.dispatch import Layout
from quadroute.layer.experts import product_dtype
from quadroute.layer.parallel.copies import Copies, KeptCopies, Weights
from quadroute.layer.parallel.exchange import REFUSED, all_gather, from_experts, to_experts
from quadroute.layer.parallel.rounds import assign_picks, plan_rounds
from quadroute.routers.routing import count_load


@dataclass(frozen=True)
class Options:
    """As `split_experts` describes them."""

    max_tokens: int | None
    redundant: int
    capacity_factor: float | None


class SplitExperts(nn.Module):
    """Stands in for `whole`, with parameters of the same names that are DTensors, sharded by expert.

    Their gradients are the mean over the ranks' losses, as DDP's and FSDP's are.
    """

    def __init__(self, whole: Any, mesh: DeviceMesh, options: Options) -> None:
        super().__init__()
        self.num_experts, self.mesh, self.options = whole.num_experts, mesh, options
        self._names = [name for name, _ in whole.named_parameters()]
        for name, matrices in whole.named_parameters():
            shards = distribute_tensor(matrices.detach(), mesh, [Shard(0)])
            self.register_parameter(name, nn.Parameter(shards, matrices.requires_grad))
        # A partial, so that the module does not become a child with entries in the state dict.
        self._compute = partial(_compute, _without_weights(whole))
        self._kept: KeptCopies | None = None
        self.train(whole.training)

    def forward(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of (T, k) `experts` on (T, dim) x. All ranks must call it, even with no tokens."""
        return self._exchange_by_counts(x.to(product_dtype(x)), experts.long(), weights).to(x.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, ranks={self.mesh.size()}, {self.options}"

    @torch.compiler.disable
    def _exchange_by_counts(self, x: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        home, rank = self._home_weights(x.dtype), self.mesh.get_local_rank()
        counts = self._share_counts(picks, home)
        experts, shares, held = self._place(counts.sum(0), home)
        moves = plan_rounds(counts, experts, shares, self._row_limit(top_k=picks.shape[1]))
        rounds, slots = assign_picks(picks, experts, moves[:, rank])
        if len(moves) == 1:
            return self._run_round(x, weights, slots, moves[0], held)
        # A round keeps no rows for the backward pass, which runs it again.
        run_round = partial(checkpoint, self._run_round, use_reentrant=False, preserve_rng_state=False)
        total = torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        for number, its_moves in enumerate(moves):
            total += run_round(x, weights, slots.where(rounds == number, -1), its_moves, held)
        return total.to(x.dtype)

    def _home_weights(self, dtype: torch.dtype) -> Weights:
        return {name: getattr(self, name).to_local().to(dtype) for name in self._names}

    def _share_counts(self, picks: Tensor, home: Weights) -> np.ndarray:
        """Every rank's picks of each expert. The same message says what else all ranks must agree on."""
        if not self._keeps_copies():
            self._kept = None
        counts, too_long = count_load(picks, self.num_experts), self._is_too_long(picks)
        changed = self._kept.changed_at_home(home) if self._kept else counts.new_zeros(())
        message = torch.cat([counts, counts.new_full((1,), too_long), changed[None]])
        messages = all_gather(message, self.mesh.get_group()).cpu().numpy()
        if messages[:, -2].any():
            raise self._too_long_error(picks) if too_long else RuntimeError(REFUSED)
        if messages[:, -1].any():
            self._kept = None
        return messages[:, :-2]

    def _place(self, loads: np.ndarray, home: Weights) -> tuple[np.ndarray, np.ndarray, list[Weights]]:
        """Each slot's expert, each slot's number of rows, and the weights in this rank's slots."""
        redundant, group = self.options.redundant, self.mesh.get_group()
        if not redundant:
            return np.arange(len(loads)).reshape(group.size(), -1), loads.reshape(group.size(), -1), [home]
        if not self._keeps_copies():
            copies = Copies(loads, redundant, group)
            return copies.experts, copies.shares(loads), list(copies.fetch(home))
        if self._kept is None or not self._kept.still_fit(loads):
            self._kept = KeptCopies(Copies(self._kept.loads if self._kept else loads, redundant, group), home)
        return self._kept.copies.experts, self._kept.copies.shares(loads), [home, self._kept.weights]

    def _run_round(
        self, x: Tensor, weights: Tensor, slots: Tensor, moves: np.ndarray, held: list[Weights]
    ) -> Tensor:
        """`moves` counts rows by (sender, receiver, slot), and `slots` is where this rank's picks go."""
        group, rank = self.mesh.get_group(), self.mesh.get_local_rank()
        outgoing, incoming = moves[rank], moves[:, rank]
        sizes = outgoing.sum(1).tolist(), incoming.sum(1).tolist()
        layout = Layout.of(slots, outgoing.size, None)
        layout = Layout(layout.slots[: outgoing.sum()], layout.places, layout.ends)
        done = self._run_slots(to_experts(layout.dispatch(x), *sizes, group), incoming, held, weights.dtype)
        return weigh_and_combine(layout, from_experts(done, *sizes, group), weights)

    def _run_slots(
        self, rows: Tensor, incoming: np.ndarray, held: list[Weights], dtype: torch.dtype
    ) -> Tensor:
        """Run rows that are in the order of `incoming`, which counts them by (sender, slot)."""
        slots = torch.from_numpy(np.indices(incoming.shape)[1].repeat(incoming.ravel())).to(rows.device)
        at_home = self.num_experts // self.mesh.size()
        own_rows = int(incoming[:, :at_home].sum())
        if own_rows == len(rows):
            return self._compute(held[0], rows, slots, dtype)
        # Own experts and copies run apart, since joining their weights would double them in memory.
        by_slot = Layout.of(slots[:, None], incoming.shape[1], None)
        own, copied = by_slot.dispatch(rows).split([own_rows, len(rows) - own_rows])
        slots = slots[by_slot.slots]
        own = self._compute(held[0], own, slots[:own_rows], dtype)
        copied = self._compute(held[1], copied, slots[own_rows:] - at_home, dtype)
        return by_slot.combine(torch.cat([own, copied]))

    def _keeps_copies(self) -> bool:
        return not self.training and not torch.is_grad_enabled()

    def _row_limit(self, top_k: int) -> int | None:
        factor, max_tokens = self.options.capacity_factor, self.options.max_tokens
        return None if factor is None or max_tokens is None else int(factor * max_tokens * top_k)

    def _is_too_long(self, picks: Tensor) -> bool:
        """With a capacity factor, a long batch only takes more rounds."""
        limit = self.options.max_tokens if self.training and self.options.capacity_factor is None else None
        return limit is not None and len(picks) > limit

    def _too_long_error(self, picks: Tensor) -> ValueError:
        return ValueError(
            f"this rank's batch of {len(picks):,} tokens needs more room than "
            f"max_tokens={self.options.max_tokens:,}; raise it, or pass capacity_factor"
        )


def weigh_and_combine(layout: Layout, rows: Tensor, weights: Tensor) -> Tensor:
    """Weights stay with their tokens, which saves sending them out and their gradients back."""
    gates = Layout(layout.slots, layout.places.view(-1, 1), layout.ends).dispatch(weights.reshape(-1, 1))
    return layout.combine((rows * gates).to(rows.dtype))


def _without_weights(whole: nn.Module) -> nn.Module:
    substitutes: dict[int, Any] = {id(each): nn.Parameter(each.to("meta")) for each in whole.parameters()}
    # transformers picks its experts' back end from the model's config, on each call.
    config = getattr(whole, "config", None)
    return deepcopy(whole, substitutes | {id(config): config})


def _compute(
    module: Any, held: Weights, rows: Tensor, experts: Tensor, dtype: torch.dtype, *more: Any
) -> Tensor:
    """Run each row through one of the `held` experts, by the arithmetic of the module that was split."""
    if len(rows) == 0:
        # An idle rank must still join the others' backward exchanges, and have zeros for its gradients.
        return rows + sum(matrices[:0].sum() for matrices in held.values())
    module.num_experts = len(next(iter(held.values())))
    ones = rows.new_ones(len(rows), 1, dtype=dtype)
    return functional_call(module, held, (rows, experts[:, None], ones, *more)).to(rows.dtype)
