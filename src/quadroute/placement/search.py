"""Improve a layout for the even or the exact split, by telling the annealer what a position and a pool are."""

from dataclasses import dataclass

import numpy as np

from quadroute.placement.annealing import Items, Limit, Positions, anneal
from quadroute.placement.layouts import holdings
from quadroute.placement.traffic import Traffic

_HOT, _COLD = 0.3, 0.003
_RADII = (0, 1, 2)


@dataclass(frozen=True)
class MoveLimit:
    """At most `most` slots may take an expert that their rank did not hold in the `previous` layout."""

    previous: np.ndarray
    most: int


def search_even(
    layout: np.ndarray, traffic: Traffic, *, tries: int, limit: MoveLimit | None = None, seed: int = 0
) -> np.ndarray:
    """Swap single slots. Each rank is a pool, and a copy brings it an equal share of its expert's load."""
    ranks, slots = layout.shape
    experts = layout.ravel()
    rank = np.arange(layout.size) // slots
    on_rank = rank[:, None] == np.arange(ranks)
    items = _items(traffic, experts, share=1 / np.bincount(experts)[experts])
    order = _search(items, rank, on_rank, np.eye(ranks, dtype=bool), tries, limit, seed)
    return experts[order].reshape(layout.shape)


def search_exact(
    layout: np.ndarray, traffic: Traffic, *, tries: int, limit: MoveLimit | None = None, seed: int = 0
) -> np.ndarray:
    """Swap whole experts, with all their slots, so the ranks stay joined as they are.

    Under the exact split, the busiest rank has the load of the worst pool of ranks: the experts that have no
    copy outside the pool, over its number of ranks. The pools that matter are small and joined.
    """
    holds = holdings(layout)
    experts = np.arange(len(holds))
    items = _items(traffic, experts, share=np.ones(len(experts)))
    order = _search(items, experts, holds, _joined_pools(holds), tries, limit, seed)
    return order[layout]


def _joined_pools(holds: np.ndarray) -> np.ndarray:
    """(pools, ranks): each rank, and the ranks of each copied expert, each also with its neighbours."""
    shared = holds[holds.sum(1) > 1].astype(np.float32)
    neighbours = shared.T @ shared + np.eye(holds.shape[1], dtype=np.float32) > 0
    grown = [np.concatenate([np.eye(holds.shape[1], dtype=bool), shared > 0])]
    while True:
        wider = grown[-1].astype(np.float32) @ neighbours > 0
        if (wider == grown[-1]).all():
            break
        grown.append(wider)
    pools = np.unique(np.concatenate([grown[r] for r in _RADII if r < len(grown)] + grown[-1:]), axis=0)
    return pools[~pools.all(1)] if len(pools) > 1 else pools


def _items(traffic: Traffic, experts: np.ndarray, share: np.ndarray) -> Items:
    load = np.column_stack([traffic.mean, traffic.factors])[experts] * share[:, None]
    return Items(load.astype(np.float32), traffic.noise[experts] * share**2, experts.copy())


def _search(
    items: Items,
    place: np.ndarray,
    on_rank: np.ndarray,
    pools: np.ndarray,
    tries: int,
    limit: MoveLimit | None,
    seed: int,
) -> np.ndarray:
    """The item for each position. `on_rank` is (positions, ranks), and `pools` is (pools, ranks)."""
    on_rank = on_rank.astype(np.float32)
    inside = on_rank @ ~pools.T == 0
    first_pool = np.concatenate([[0], inside.sum(1).cumsum()])
    positions = Positions(place, first_pool, inside.nonzero()[1].copy(), pools.sum(1))
    if limit is None:
        moves = Limit(np.zeros((len(place), len(place)), np.int16), 1 << 30)
    else:
        moves = Limit((~holdings(limit.previous)[items.expert] @ on_rank.T).astype(np.int16), limit.most)
    item_at = np.arange(len(place))
    anneal(items, positions, moves, item_at, tries, _HOT, _COLD, seed)
    return item_at
