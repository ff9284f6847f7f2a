"""Which experts each rank holds, and how a batch's tokens are shared among their copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from quadroute.placement.files import write_plan
from quadroute.placement.inputs import checked_layout, checked_loads, like, to_numpy
from quadroute.placement.splitting import assign_picks, excess, split_loads
from quadroute.runtime.errors import InputError, check_choice, check_count

SPLITS = ("even", "exact")


@dataclass(frozen=True, eq=False)
class Placement:
    """The expert in each slot, `experts` of (layers, ranks, slots), and the split that it was planned for.

    The `rule` "even" gives an expert's copies equal shares. "exact" makes each batch's busiest rank the least
    possible. Methods follow the rule unless they are given another `split`. Their `loads` are tokens for each
    expert, of (..., layers, experts); a tensor gives a tensor.
    """

    experts: np.ndarray
    rule: str = "even"

    def __post_init__(self) -> None:
        check_choice("split", self.rule, SPLITS)
        experts = checked_layout(self.experts)
        experts.flags.writeable = False  # Kernels index with these ids.
        object.__setattr__(self, "experts", experts)

    @cached_property
    def num_experts(self) -> int:
        return int(self.experts.max()) + 1

    def split(self, loads: Any, *, split: str | None = None) -> Any:
        """Whole tokens for each slot, (..., layers, ranks, slots). None is lost."""
        return like(loads, self._shares(loads, split, whole=True).astype(np.int64))

    def rank_loads(self, loads: Any, *, split: str | None = None) -> Any:
        """Tokens for each rank, (..., layers, ranks), before rounding to whole ones."""
        return like(loads, self._shares(loads, split).sum(-1))

    def imbalance(self, loads: Any, *, split: str | None = None) -> Any:
        """The busiest rank over the mean, less 1, (..., layers)."""
        return like(loads, excess(self._shares(loads, split).sum(-1)))

    def assign(self, picks: Any, *, layer: int = 0, loads: Any = None, earlier: Any = None) -> Any:
        """The slot, numbered `rank * slots + slot`, for each expert id in `picks`. A negative id gets -1.

        If a batch is spread over processes, each gives the whole batch's `loads` for this layer, and the part
        of them that is `earlier`, on processes of a lower number. Together they then fill the slots exactly.
        """
        check_count("layer", layer, 0, len(self.experts) - 1)
        ids = to_numpy("picks", picks)
        if ids.dtype.kind == "f" or ids.max(initial=0) >= self.num_experts:
            raise InputError(
                f"picks must be whole expert ids below {self.num_experts}, got {ids.max(initial=0)}"
            )
        flat_ids = ids.astype(np.int64).ravel()
        own = np.bincount(flat_ids[flat_ids >= 0], minlength=self.num_experts).astype(np.float64)
        total = own if loads is None else checked_loads(loads, whole=True)
        before = np.zeros_like(own) if earlier is None else checked_loads(earlier, whole=True)
        if total.shape != own.shape or before.shape != own.shape or (before + own > total).any():
            raise InputError(
                f"loads must have the shape {own.shape}, and count these picks and the earlier ones"
            )

        layout = self.experts[layer : layer + 1]
        shares = split_loads(layout, total[None], exact=self.rule == "exact", whole=True)
        return like(picks, assign_picks(layout.ravel(), shares.ravel(), before, flat_ids).reshape(ids.shape))

    def save(
        self,
        path: str | Path,
        *,
        engine: str = "quadroute",
        layers: Sequence[int] | None = None,
        depth: int | None = None,
    ) -> None:
        """Write the plan in the format that `engine` loads.

        For a model with dense layers, `layers` gives the model's number of each row, and `depth` counts all.
        """
        write_plan(path, self.experts, engine=engine, rule=self.rule, layers=layers, depth=depth)

    def _shares(self, loads: Any, split: str | None, whole: bool = False) -> np.ndarray:
        rule = self.rule if split is None else split
        check_choice("split", rule, SPLITS)
        array = checked_loads(loads, whole=whole)
        if array.shape[-2:] != (len(self.experts), self.num_experts):
            raise InputError(
                f"this plan needs loads of (..., {len(self.experts)} layers, {self.num_experts} experts), "
                f"got {array.shape}"
            )
        return split_loads(self.experts, array, exact=rule == "exact", whole=whole)
