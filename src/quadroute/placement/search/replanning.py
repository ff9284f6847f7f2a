"""Replan from a previous layout, changing few slots."""

from dataclasses import dataclass

import numpy as np

from quadroute.placement.search.layouts import holdings


@dataclass(frozen=True)
class MoveLimit:
    """At most `most` slots may take an expert that their rank did not hold in the `previous` layout."""

    previous: np.ndarray
    most: int


def moved_slots(layout: np.ndarray, previous: np.ndarray) -> int:
    """How many slots take an expert that their rank did not hold."""
    return int((holdings(layout) & ~holdings(previous)).sum())


def match_ranks(layout: np.ndarray, previous: np.ndarray, *, nodes: int) -> np.ndarray:
    """Renumber the nodes, and the ranks within each, so that most experts stay where they were."""
    from scipy.optimize import linear_sum_assignment  # It takes longer to import than a small plan takes.

    size = len(layout) // nodes
    common = holdings(previous).T.astype(np.float32) @ holdings(layout)
    blocks = common.reshape(nodes, size, nodes, size)
    _, node_order = linear_sum_assignment(blocks.sum((1, 3)), maximize=True)
    order = [
        new * size + linear_sum_assignment(blocks[old, :, new], maximize=True)[1]
        for old, new in enumerate(node_order)
    ]
    return layout[np.concatenate(order)]


def keep_slots(layout: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """Order each rank's slots so that an expert which stays on the rank stays in its slot."""
    ordered = previous.copy()
    for slots, experts in zip(ordered, layout, strict=True):
        arriving = np.setdiff1d(experts, slots)
        slots[_repeated(slots) | ~np.isin(slots, experts)] = arriving
    return ordered


def _repeated(slots: np.ndarray) -> np.ndarray:
    return np.tril(slots[:, None] == slots, -1).any(1)


def count_repeats(layout: np.ndarray) -> int:
    """How many slots repeat an expert that their rank already holds."""
    return layout.size - int(holdings(layout).sum())


def without_repeats(layout: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Give each slot that repeats an expert on its rank to the heaviest expert that the rank lacks."""
    layout = layout.copy()
    for slots in layout:
        for slot in np.flatnonzero(_repeated(slots)):
            per_slot = weight / holdings(layout).sum(1)
            per_slot[slots] = -np.inf
            slots[slot] = per_slot.argmax()
    return layout


def recount(layout: np.ndarray, weight: np.ndarray, *, most: int) -> np.ndarray:
    """Hand up to `most` slots from the experts that need their copies least to those that need one most."""
    layout = layout.copy()
    for _ in range(most):
        holds = holdings(layout)
        copies = holds.sum(1)
        taker = np.where(copies < len(layout), weight / copies, -np.inf).argmax()
        after = np.where(copies > 1, weight / np.maximum(copies - 1, 1), np.inf)[layout]
        after[holds[taker]] = np.inf
        if after.min() >= weight[taker] / copies[taker]:
            break
        rank_load = (weight / copies)[layout].sum(1, keepdims=True)
        layout.flat[np.where(after == after.min(), rank_load, np.inf).argmin()] = taker
    return layout
