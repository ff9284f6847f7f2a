"""Order experts so that expert-parallel ranks, which hold equal runs of them, get even loads."""

from itertools import combinations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from quadroute.runtime.errors import InputError, check_count


def check_ranks(ranks: int, num_experts: int) -> None:
    check_count("ranks", ranks, 1)
    if num_experts % ranks:
        divisors = ", ".join(str(n) for n in range(1, num_experts + 1) if num_experts % n == 0)
        raise InputError(
            f"{ranks} ranks cannot hold equal shares of {num_experts} experts; these can: {divisors}"
        )


def rank_loads(load: ArrayLike, ranks: int) -> NDArray:
    return np.asarray(load).reshape(ranks, -1).sum(1)


def max_violation(load: ArrayLike) -> float:
    """(largest - mean) / mean."""
    return float(np.asarray(load).max() / np.asarray(load).mean() - 1)


def even_order(load: ArrayLike, ranks: int, groups: int = 1) -> list[int]:
    """An order that evens the ranks' loads, and is never worse than the present one.

    Grouped routing scores whole groups, so these move as units, and an expert moves only inside its own.
    """
    load = np.asarray(load, dtype=float)
    members = np.arange(len(load)).reshape(groups, -1)
    if groups % ranks == 0:
        return members[_partition(load[members].sum(1), ranks)].ravel().tolist()
    if ranks % groups == 0:
        return np.concatenate([row[_partition(load[row], ranks // groups)] for row in members]).tolist()
    return members.ravel().tolist()


def _partition(load: NDArray, parts: int) -> NDArray:
    """Make the best swap between each pair of parts, until none brings a pair closer together."""
    order = np.arange(len(load)).reshape(parts, -1)
    improved = True
    while improved:
        improved = False
        for first, second in combinations(order, 2):
            gap = load[first].sum() - load[second].sum()
            after = np.abs(gap - 2 * (load[first, None] - load[second]))
            i, j = np.unravel_index(after.argmin(), after.shape)
            if after[i, j] < abs(gap) - 1e-9 * load.sum():
                first[i], second[j] = second[j], first[i]
                improved = True
    return order.ravel()
