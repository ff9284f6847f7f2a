"""Cells: sets of distinct experts, in which every expert, and every pair if possible, is equally common.

Each design has shape (n - 1, n, size). Entry [j, i] is the cell of column j whose first expert is i.
"""

from functools import lru_cache

import numpy as np

from quadroute.squares import latin_squares, square_count


@lru_cache(maxsize=4)
def latin_cells(n: int, size: int) -> np.ndarray:
    """One expert from each of `size` orthogonal squares or, with too few, cyclic shifts of offsets."""
    if size > square_count(n) or n == 1:
        return ((np.arange(n)[:, None] + _even_offsets(n, size)[:, None]) % n).astype(np.int32)
    # All the squares agree in column 0, and nowhere else.
    cells = latin_squares(n, size).transpose(2, 1, 0)[1:]
    return np.take_along_axis(cells, cells[..., :1].argsort(axis=1), axis=1)


def random_cells(n: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Cells whose other experts are drawn at random: the ablation of orthogonality."""
    others = np.stack([rng.random((n, n - 1)).argsort(axis=1)[:, : size - 1] for _ in range(max(n - 1, 1))])
    offsets = np.pad(others + 1, ((0, 0), (0, 0), (1, 0)))
    return ((np.arange(n)[:, None] + offsets) % n).astype(np.int32)


def _even_offsets(n: int, size: int) -> np.ndarray:
    """Sets of residues, each grown by the one whose differences from the rest have been used least."""
    offsets = np.zeros((max(n - 1, 1), size), np.int64)
    used = np.zeros(n, np.int64)
    for column, chosen in enumerate(offsets):
        residues = (np.arange(n) + column + 1) % n
        for place in range(1, size):
            cost = used[(residues[:, None] - chosen[:place]) % n].sum(axis=1)
            cost[np.isin(residues, chosen[:place])] = np.iinfo(np.int64).max
            chosen[place] = residues[0 if place == 1 else cost.argmin()]
            differences = chosen[place] - chosen[:place]
            np.add.at(used, np.concatenate([differences, -differences]) % n, 1)
    return offsets
