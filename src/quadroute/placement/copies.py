"""Choose copies for experts whose homes are fixed, as they are while a model trains."""

from typing import Any

import numpy as np

from quadroute.placement.inputs import check_sizes, checked_steps
from quadroute.placement.placement import Placement
from quadroute.placement.search.layouts import latin_columns
from quadroute.placement.splitting import mean_excess
from quadroute.runtime.kernels import kernel


def plan_copies(loads: Any, *, ranks: int, redundant: int) -> Placement:
    """A placement for the exact split whose ranks hold the experts in order, and then their copies.

    It is quick enough to make for each batch, and the same loads give the same plan in every process.
    """
    steps = checked_steps(loads)
    check_sizes(steps.shape[2], ranks=ranks)
    check_sizes(steps.shape[2], ranks=ranks, redundant=redundant)
    layouts = []
    for layer in steps.transpose(1, 0, 2):
        load = layer.sum(0)
        choices = [_along_columns(load, ranks, redundant // ranks), _fill_up(load, ranks, redundant // ranks)]
        # Rounded, so that the layout that joins every rank wins when both are even.
        layouts.append(min(choices, key=lambda layout: round(mean_excess(layout, layer, exact=True), 6)))
    return Placement(np.stack(layouts), rule="exact")


def _along_columns(load: np.ndarray, ranks: int, rounds: int) -> np.ndarray:
    """In each round, a rank copies the heaviest expert of the one before it in a Latin square's column."""
    layout = np.arange(len(load)).reshape(ranks, -1)
    columns = latin_columns(ranks)
    for round_ in range(rounds):
        per_slot = load / np.bincount(layout.ravel())
        offered = np.zeros((ranks, len(load)), bool)
        np.put_along_axis(offered, layout[columns[round_ % len(columns)].argsort()], True, axis=1)
        worth = np.where(offered, per_slot, -1.0)
        np.put_along_axis(worth, layout, -np.inf, axis=1)
        layout = np.column_stack([layout, worth.argmax(1)])
    return layout


@kernel
def _fill_up(load: np.ndarray, ranks: int, spare: int) -> np.ndarray:
    """The lightest rank with a spare slot copies the busiest rank's largest share, and fills up from it.

    This is how an alias table is built. An expert that outweighs several ranks gets a copy for each.
    """
    homes = len(load) // ranks
    layout, shares = np.full((ranks, homes + spare), -1), np.zeros((ranks, homes + spare))
    layout[:, :homes], shares[:, :homes] = (
        np.arange(len(load)).reshape(ranks, homes),
        load.reshape(ranks, homes),
    )
    for _ in range(ranks * spare):
        rank_load = shares.sum(1)
        taker = np.argmin(np.where(layout[:, -1] < 0, rank_load, np.inf))
        lacks = np.ones(len(load) + 1, np.bool_)
        lacks[layout[taker]] = False
        giver, slot, best = 0, 0, (-1.0, -1.0)
        for rank, place in np.ndindex(layout.shape):
            if lacks[layout[rank, place]] and (rank_load[rank], shares[rank, place]) > best:
                giver, slot, best = rank, place, (rank_load[rank], float(shares[rank, place]))
        amount = min(shares[giver, slot], max(rank_load.mean() - rank_load[taker], 0.0))
        free = np.argmin(layout[taker])
        layout[taker, free], shares[taker, free] = layout[giver, slot], amount
        shares[giver, slot] -= amount
    return layout
