"""Give each weighted token a cell, so that every expert carries the same weight."""

import numpy as np

from quadroute.runtime.kernels import kernel

_COLUMNS_TRIED = 16


def pack(weights: np.ndarray, cells: np.ndarray, top_k: int, rng: np.random.Generator) -> np.ndarray:
    """A cell for each token, heaviest first. A cell's first `top_k` are evened apart from its others."""
    shuffled = rng.permutation(len(weights))
    order = shuffled[np.argsort(-weights[shuffled], kind="stable")]
    columns = rng.integers(len(cells), size=len(weights))
    return _pack(weights, order, columns, np.ascontiguousarray(cells), top_k)


@kernel
def _pack(
    weights: np.ndarray, order: np.ndarray, columns: np.ndarray, cells: np.ndarray, top_k: int
) -> np.ndarray:
    count, num_experts, size = cells.shape
    carried = np.zeros((2, num_experts))
    packed = np.empty((len(weights), size), np.int32)
    for token in order:
        first = carried[0].argmin()
        best, lightest = 0, np.inf
        for step in range(min(count, _COLUMNS_TRIED)):
            column = (columns[token] + step) % count
            weight = 0.0
            for place in range(1, size):
                weight += carried[int(place >= top_k), cells[column, first, place]]
            if weight < lightest:
                best, lightest = column, weight
        for place in range(size):
            packed[token, place] = cells[best, first, place]
            carried[int(place >= top_k), packed[token, place]] += weights[token]
    return packed
