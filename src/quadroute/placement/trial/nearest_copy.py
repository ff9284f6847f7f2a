"""SGLang's choice of copy under a loaded plan with an all-to-all back end, and a rank order that suits it.

A rank uses its own copy of an expert. Failing that it uses the first copy in its node, unless the node has
all of them or none, and then it picks at random. Over all ranks that is an even split, except for an expert
that has several copies in one node and more elsewhere. No even split depends on how the ranks are numbered,
so the numbering is free to avoid that case.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from quadroute.placement.trial.steps import Loads

_ROUNDS = 40
_SWAPS_IN_A_ROUND = 128


def nearest_rank_loads(experts: NDArray[np.int64], loads: Loads, nodes: int) -> Loads:
    """(steps, layers, ranks) for a plan of (layers, ranks, slots), if all ranks send alike traffic."""
    ranks = experts.shape[1]
    by_layer = []
    for layer, layout in enumerate(experts):
        expert, rank = _copies(layout)
        shares = np.zeros((loads.shape[2], ranks))
        shares[expert, rank] = _shares(expert, rank[None], ranks, nodes)[0]
        by_layer.append(loads[:, layer] @ shares)
    return np.stack(by_layer, axis=1)


def renumber_ranks(experts: NDArray[np.int64], loads: Loads, nodes: int) -> NDArray[np.int64]:
    """The same plan, with each layer's ranks in an order that brings SGLang close to an even split."""
    totals = loads.sum(axis=0, dtype=float)
    return np.stack(
        [_renumbered(layout, total, nodes) for layout, total in zip(experts, totals, strict=True)]
    )


def _renumbered(layout: NDArray[np.int64], load: Loads, nodes: int) -> NDArray[np.int64]:
    """Find each rank a place such that the sum of squared rank loads is small."""
    ranks = len(layout)
    expert, rank = _copies(layout)
    copies = np.bincount(expert)[expert]
    even_loads = np.bincount(rank, load[expert] / copies)
    # One or two copies get even shares wherever they are.
    expert, rank, copies = expert[copies > 2], rank[copies > 2], copies[copies > 2]
    if not len(expert):
        return layout
    on_rank = np.eye(ranks)[rank]

    def costs(places: NDArray[np.int64]) -> Loads:
        strays = (_shares(expert, places[:, rank], ranks, nodes) - 1 / copies) * load[expert]
        return np.square(even_loads + strays @ on_rank).sum(axis=1)

    # An expert with more copies than there are nodes is even only within one node, and no single swap
    # leads there. So one start has the ranks of the most copied experts side by side.
    side_by_side = list(dict.fromkeys([*rank[np.lexsort((expert, -copies))], *range(ranks)]))
    ends = np.stack([_descend(start, costs) for start in (np.arange(ranks), np.argsort(side_by_side))])
    return layout[ends[costs(ends).argmin()].argsort()]


def _descend(places: NDArray[np.int64], costs: Callable[[NDArray[np.int64]], Loads]) -> NDArray[np.int64]:
    """In each round, make the best of some random swaps of two ranks."""
    random = np.random.default_rng(0)
    # The first row stays as it is, so that no round makes things worse.
    rows = np.arange(1, _SWAPS_IN_A_ROUND)
    for _ in range(_ROUNDS):
        tries = np.tile(places, (_SWAPS_IN_A_ROUND, 1))
        first, second = random.integers(len(places), size=(2, len(rows)))
        tries[rows, first], tries[rows, second] = places[second], places[first]
        places = tries[costs(tries).argmin()]
    return places


def _copies(layout: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The expert and the rank of each slot."""
    return layout.ravel(), np.repeat(np.arange(len(layout)), layout.shape[1])


def _shares(expert: NDArray[np.int64], rank: NDArray[np.int64], ranks: int, nodes: int) -> Loads:
    """Each copy's share of its expert's tokens, for each row of `rank`, (tries, copies)."""
    _, expert, copies = np.unique(expert, return_inverse=True, return_counts=True)
    node_size, shape = ranks // nodes, (len(rank), len(copies), nodes)
    cell = np.ravel_multi_index((np.arange(len(rank))[:, None], expert, rank // node_size), shape)
    held = np.bincount(cell.ravel(), minlength=np.prod(shape))
    lowest = np.full(len(held), ranks)
    np.minimum.at(lowest, cell.ravel(), rank.ravel())
    bare_nodes = (held.reshape(shape) == 0).sum(axis=2)[:, expert]
    from_own_node = np.where(rank == lowest[cell], 1 + node_size - held[cell], 1)
    shares = (from_own_node + bare_nodes * node_size / copies[expert]) / ranks
    return np.where(held[cell] == copies[expert], 1 / copies[expert], shares)
