"""Give each weighted item a cell, so that every label carries the same weight."""

import numpy as np
from numba import njit

_COLUMNS_TRIED = 16


def pack(weights: np.ndarray, cells: np.ndarray, leading: int, rng: np.random.Generator) -> np.ndarray:
    """A cell for each item, heaviest first. A cell's `leading` labels are evened apart from its others."""
    shuffled = rng.permutation(len(weights))
    order = shuffled[np.argsort(-weights[shuffled], kind="stable")]
    columns = rng.integers(len(cells), size=len(weights))
    return _pack(weights, order, columns, np.ascontiguousarray(cells), leading)


@njit(cache=True, nogil=True)
def _pack(
    weights: np.ndarray, order: np.ndarray, columns: np.ndarray, cells: np.ndarray, leading: int
) -> np.ndarray:
    count, labels, size = cells.shape
    carried = np.zeros((2, labels))
    packed = np.empty((len(weights), size), np.int32)
    for item in order:
        first = 0
        for label in range(labels):
            if carried[0, label] < carried[0, first]:
                first = label
        best, lightest = 0, np.inf
        for step in range(min(count, _COLUMNS_TRIED)):
            column = (columns[item] + step) % count
            weight = 0.0
            for place in range(1, size):
                weight += carried[int(place >= leading), cells[column, first, place]]
            if weight < lightest:
                best, lightest = column, weight
        for place in range(size):
            packed[item, place] = cells[best, first, place]
            carried[int(place >= leading), packed[item, place]] += weights[item]
    return packed
