"""Plan one layer: routing groups go to nodes, and then each node's experts to its ranks."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from itertools import chain
from math import ceil

import numpy as np

from quadroute.placement.search.layouts import eplb_layout
from quadroute.placement.search.replanning import (
    MoveLimit,
    count_repeats,
    keep_slots,
    match_ranks,
    moved_slots,
    without_repeats,
)
from quadroute.placement.search.rounds import Search
from quadroute.placement.splitting import mean_excess
from quadroute.runtime.errors import InputError

_ROUNDING = 1e-12
_LEAST_DOUBT = 0.005


@dataclass(frozen=True)
class LayerPlanner:
    steps: np.ndarray  # (steps, experts)
    _: KW_ONLY
    ranks: int
    redundant: int
    groups: int
    nodes: int
    exact: bool

    def afresh(self) -> np.ndarray:
        """The searched layout, fitted more closely to the seen steps if EPLB's rule does better on those."""
        layout = self._fill(self._share_groups())
        eplb = eplb_layout(
            self.steps.sum(0),
            ranks=self.ranks,
            redundant=self.redundant,
            groups=self.groups,
            nodes=self.nodes,
        )
        target = self._excess(eplb) + _ROUNDING
        best, least = layout, np.inf
        for candidate in chain([layout], self._closer_fits(layout, eplb)):
            if (excess := self._excess(candidate)) < least:
                best, least = candidate, excess
            if least <= target:
                break
        return best

    def within(self, limit: MoveLimit) -> np.ndarray:
        """The best layout found that changes no more slots than the limit allows."""
        previous = limit.previous
        layouts = []
        if limit.most < previous.size and self._keeps_groups_whole(previous):
            layouts.append(self._adjust(limit))
        # A fresh layout moves most slots. Only that can send groups to other nodes.
        if not layouts or 2 * limit.most >= previous.size:
            layouts.append(match_ranks(self.afresh(), previous, nodes=self.nodes))
        allowed = [layout for layout in layouts if moved_slots(layout, previous) <= limit.most]
        if not allowed:
            fault = "has two copies on a rank" if count_repeats(previous) else "splits a group between nodes"
            needed = min(moved_slots(layout, previous) for layout in layouts) / previous.size
            raise InputError(
                f"previous {fault}; mending that needs max_moved={ceil(100 * needed) / 100} or more"
            )
        return keep_slots(min(allowed, key=self._excess), previous)

    def _share_groups(self) -> np.ndarray:
        """(nodes, experts of each). Groups on nodes are the same problem as experts on ranks."""
        members = np.arange(self.steps.shape[1]).reshape(self.groups, -1)
        if self.nodes in (1, self.groups):
            return members.reshape(self.nodes, -1)
        search = Search(self.steps[:, members].sum(-1), ranks=self.nodes, exact=False)
        return members[search.afresh(redundant=0)].reshape(self.nodes, -1)

    def _adjust(self, limit: MoveLimit) -> np.ndarray:
        """Search from the previous layout. Each node replaces its repeats, and shares the other moves."""
        spare = max(limit.most - count_repeats(limit.previous), 0)
        layouts = []
        for node, (experts, previous) in enumerate(self._by_node(limit.previous)):
            most = count_repeats(previous) + (spare + node) // self.nodes
            layouts.append(experts[self._search(experts).within(MoveLimit(previous, most))])
        return np.concatenate(layouts)

    def _fill(self, node_experts: Iterable[np.ndarray], **options: float) -> np.ndarray:
        redundant = self.redundant // self.nodes
        return np.concatenate(
            [experts[self._search(experts, **options).afresh(redundant)] for experts in node_experts]
        )

    def _closer_fits(self, layout: np.ndarray, eplb: np.ndarray) -> Iterator[np.ndarray]:
        """Layouts that allow ever less for drift; EPLB's, with its copies put apart; wider searches."""
        for doubt in (0.3, 0.05, _LEAST_DOUBT):
            layout = self._improve(layout, doubt)
            yield layout
        parts, load = self._by_node(eplb), self.steps.sum(0)
        # A repeat is as good as an empty slot, and a copy of the lightest expert comes closest to that.
        apart = np.concatenate([experts[without_repeats(part, -load[experts])] for experts, part in parts])
        yield apart
        yield self._improve(apart, _LEAST_DOUBT)
        for daring in (1, 3, 20):
            yield self._fill((experts for experts, _ in parts), doubt=_LEAST_DOUBT, daring=daring)

    def _improve(self, layout: np.ndarray, doubt: float) -> np.ndarray:
        parts = self._by_node(layout)
        return np.concatenate(
            [experts[self._search(experts, doubt=doubt).improve(part)] for experts, part in parts]
        )

    def _by_node(self, layout: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each node's experts, and its part of the layout as indices into those."""
        return [np.unique(part, return_inverse=True) for part in np.split(layout, self.nodes)]

    def _keeps_groups_whole(self, layout: np.ndarray) -> bool:
        group = layout.reshape(self.nodes, -1) // (self.steps.shape[1] // self.groups)
        return all(len(np.unique(held)) == self.groups // self.nodes for held in group)

    def _search(self, experts: np.ndarray, **options: float) -> Search:
        ranks = self.ranks // self.nodes
        if self.exact and self.redundant // self.nodes < ranks - 1:
            # These copies cannot join all ranks, so even the usual changes are not mended for free.
            options.setdefault("doubt", 0.3)
        return Search(self.steps[:, experts], ranks=ranks, exact=self.exact, nodes=self.nodes, **options)

    def _excess(self, layout: np.ndarray) -> float:
        return mean_excess(layout, self.steps, exact=self.exact)
