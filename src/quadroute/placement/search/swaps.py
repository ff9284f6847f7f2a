"""Improve a layout for the even or the exact split, by giving the annealer items, positions and pools."""

from dataclasses import dataclass

import numpy as np

from quadroute.placement.search.annealing import Items, Positions, anneal
from quadroute.placement.search.layouts import holdings
from quadroute.placement.search.replanning import MoveLimit
from quadroute.placement.search.traffic import Traffic

# A swap of whole experts touches many pools, and matters less, since the split mends what is left.
_EXACT_SHARE = 4
_NEIGHBOURHOODS = 2


def tries_for(slots: int) -> int:
    return slots * min(20 * slots, 1000)


@dataclass(frozen=True)
class Swaps:
    traffic: Traffic
    limit: MoveLimit | None = None
    seed: int = 0

    def for_even_split(self, layout: np.ndarray) -> np.ndarray:
        """Swap single slots. Each rank is a pool, and each copy has an equal share of its expert."""
        experts = layout.flatten()
        rank = np.arange(layout.size) // layout.shape[1]
        pools = np.eye(len(layout), dtype=bool)
        share = 1 / np.bincount(experts)[experts]
        item_at = self._anneal(
            experts, share, holder=rank, on_rank=pools[rank], pools=pools, tries=tries_for(layout.size)
        )
        return experts[item_at].reshape(layout.shape)

    def for_exact_split(self, layout: np.ndarray) -> np.ndarray:
        """Swap whole experts, with all their slots, so that the ranks stay joined as they are.

        A pool of ranks must take the experts that have no copy outside it. Under the exact split, the busiest
        rank has the load per rank of the worst pool.
        """
        holds = holdings(layout)
        experts, share = np.arange(len(holds)), np.ones(len(holds))
        tries = tries_for(layout.size) // _EXACT_SHARE
        item_at = self._anneal(
            experts, share, holder=experts, on_rank=holds, pools=_likely_pools(holds), tries=tries
        )
        return item_at[layout]

    def _anneal(
        self,
        experts: np.ndarray,
        share: np.ndarray,
        *,
        holder: np.ndarray,
        on_rank: np.ndarray,
        pools: np.ndarray,
        tries: int,
    ) -> np.ndarray:
        """Item i is `share[i]` of `experts[i]`. `on_rank` and `pools` have a column for each rank."""
        traffic, ranks = self.traffic, pools.shape[1]
        load = np.column_stack(
            [traffic.mean[experts], traffic.noise[experts] * share, traffic.factors[experts]]
        )
        on_rank = on_rank.astype(np.float32)
        if self.limit is None:
            moves, most_moved = np.zeros((len(experts), len(experts)), np.int16), len(experts) * ranks
        else:
            moves = (~holdings(self.limit.previous)[experts] @ on_rank.T).astype(np.int16)
            most_moved = self.limit.most
        items = Items(load=(load * share[:, None]).astype(np.float32), expert=experts, moves=moves)

        inside = on_rank @ ~pools.T == 0
        first_pool = np.concatenate([[0], inside.sum(1).cumsum()])
        positions = Positions(holder, inside.nonzero()[1].copy(), first_pool, pool_ranks=pools.sum(1))
        return anneal(items, positions, ranks, most_moved, tries, self.seed)


def _likely_pools(holds: np.ndarray) -> np.ndarray:
    """(pools, ranks): each rank, each expert's ranks, those with their neighbours, and all they reach."""
    pools = np.concatenate([np.eye(holds.shape[1], dtype=np.float32), holds[holds.sum(1) > 1]])
    neighbours = np.minimum(pools.T @ pools, 1)
    reached = neighbours
    for _ in range(holds.shape[1].bit_length()):
        reached = np.minimum(reached @ reached, 1)
    found = [pools, reached]
    for _ in range(_NEIGHBOURHOODS):
        pools = np.minimum(pools @ neighbours, 1)
        found.append(pools)
    distinct = np.array(list({pool.tobytes(): pool for pool in np.concatenate(found) > 0}.values()))
    # All ranks together carry the same load in every layout.
    return distinct[~distinct.all(1)] if len(distinct) > 1 else distinct
