"""Choose which experts to copy to which ranks, and fetch their weights from home.

Copies are not parameters. Training fetches them in every call, for that call's loads, so a recomputation
under checkpointing repeats the first pass exactly. Inference keeps them until they are stale or fit badly.
"""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from quadroute.layer.parallel.exchange import all_to_all
from quadroute.placement import plan_copies

Weights = dict[str, Tensor]  # by name, each with one entry for each expert

# Inference chooses afresh once uneven ranks have cost this many rows for each copy on a rank. An expert is
# about as large as this many rows, so moving copies never costs much more than keeping them did.
_ROWS_A_COPY = 2048
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Copies:
    """One choice of copies, as this rank sees it."""

    def __init__(self, loads: np.ndarray, redundant: int, group: dist.ProcessGroup) -> None:
        ranks, rank = group.size(), group.rank()
        self.group, self.placement = group, plan_copies(loads[None], ranks=ranks, redundant=redundant)
        at_home, experts = len(loads) // ranks, self.placement.experts[0]
        # An all-to-all delivers a rank's copies in the order of their homes.
        self._order = np.where(np.arange(experts.shape[1]) < at_home, -1, experts).argsort(1, kind="stable")
        self.experts = np.take_along_axis(experts, self._order, axis=1)
        homes, places = np.divmod(self.experts[:, at_home:], at_home)
        self.lent: list[int] = places[homes == rank].tolist()
        self.sent: list[int] = (homes == rank).sum(1).tolist()
        self.received: list[int] = np.bincount(homes[rank], minlength=ranks).tolist()

    def shares(self, loads: np.ndarray) -> np.ndarray:
        """The (ranks, slots) rows that leave the busiest rank the fewest."""
        return np.take_along_axis(self.placement.split(loads[None])[0], self._order, axis=1)

    def fetch(self, home: Weights) -> tuple[Weights, Weights]:
        """The weights to use for this rank's own experts, and for its copies."""
        own, fetched = {}, {}
        for name, matrices in home.items():
            own[name], fetched[name] = _Lend.apply(matrices, self)
        return own, fetched


class KeptCopies:
    """Copies that outlive a call, for inference."""

    def __init__(self, copies: Copies, home: Weights) -> None:
        self.copies, self.weights = copies, copies.fetch(home)[1]
        self._checksums = self._checksums_of(home)
        self._wasted_rows = 0.0
        self.loads: Any = 0  # summed since these copies were chosen

    def changed_at_home(self, home: Weights) -> Tensor:
        """Whether an expert that this rank lent has changed, by any means, or moved to another device."""
        now, then = self._checksums_of(home), self._checksums
        if (now.shape, now.device, now.dtype) != (then.shape, then.device, then.dtype):
            return now.new_ones((), dtype=torch.bool)
        return (now != then).any()

    def still_fit(self, loads: np.ndarray) -> bool:
        """Note a batch's loads, and say whether these copies should serve it."""
        rows = self.copies.shares(loads).sum(1)
        self._wasted_rows += rows.max() - rows.mean()
        self.loads = self.loads + loads
        return self._wasted_rows < _ROWS_A_COPY * sum(self.copies.received)

    def _checksums_of(self, home: Weights) -> Tensor:
        bits = [matrices.view(_INTEGERS[matrices.itemsize]) for matrices in home.values()]
        sums = [
            each[index].sum(-1, dtype=each.dtype).flatten() for each in bits for index in self.copies.lent
        ]
        return torch.cat([bits[0].new_empty(0), *sums])


class _Lend(torch.autograd.Function):
    """Own experts pass through here too, so that the copies' gradients can be added to theirs in place."""

    @staticmethod
    def forward(ctx: Any, home: Tensor, copies: Copies) -> tuple[Tensor, Tensor]:
        ctx.copies, ctx.lent = copies, torch.tensor(copies.lent, dtype=torch.int64, device=home.device)
        fetched = all_to_all(home.index_select(0, ctx.lent), copies.sent, copies.received, copies.group)
        return home.view_as(home), fetched

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_home: Tensor, by_fetched: Tensor) -> tuple[Tensor, None]:
        returned = all_to_all(by_fetched, ctx.copies.received, ctx.copies.sent, ctx.copies.group)
        return by_home.index_add_(0, ctx.lent, returned), None
