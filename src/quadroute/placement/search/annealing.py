"""Swap items between positions, by simulated annealing, so that no pool of ranks is likely to be overloaded.

For any threshold, the expected load of the busiest pool is at most the threshold plus the sum, over pools, of
the expected load above it. That sum is the cost. Unlike a sum of squares, it lets a pool whose load varies
carry less.
"""

from typing import NamedTuple

import numpy as np

from quadroute.placement.search.traffic import FACTORS
from quadroute.runtime.kernels import FAST_MATH, kernel, step

# A load is a vector that adds up over items: its mean, its own variance, and then its factors.
_MEAN, _NOISE, _WIDTH = 0, 1, 2 + FACTORS
_STAGES = 16
# The first and last temperatures, as shares of the cost for each rank.
_HOT, _COLD = 0.15, 0.005
_TRIES_PER_PRICE = 128


class Items(NamedTuple):
    """Item i starts in position i."""

    load: np.ndarray  # (items, 2 + FACTORS) in float32
    expert: np.ndarray  # (items,)
    moves: np.ndarray  # (items, positions): the slots that count as moved if the item takes the position


class Positions(NamedTuple):
    holder: np.ndarray  # (positions,): positions with one holder cannot take two items of an expert
    pools: np.ndarray  # The pools that each position loads, ascending, one position after another
    first_pool: np.ndarray  # (positions + 1,): where each position's part of `pools` starts
    pool_ranks: np.ndarray  # (pools,): how many ranks share the pool's load


@step(fastmath=FAST_MATH, inline="always")
def _moments(
    loads: np.ndarray, pool: int, change: np.ndarray, sign: float, ranks: int
) -> tuple[float, float]:
    """The mean and variance for each rank of a pool, after adding `sign * change` to its load."""
    variance = np.float32(0)
    for k in range(_WIDTH):
        value = loads[pool, k] + np.float32(sign) * change[k]
        variance += value * value if k > _NOISE else np.float32(0)
    variance += loads[pool, _NOISE] + np.float32(sign) * change[_NOISE]
    share = 1 / ranks
    return (loads[pool, _MEAN] + sign * change[_MEAN]) * share, max(variance * share * share, 1e-24)


@step(fastmath=FAST_MATH, inline="always")
def _expected_above(margin: float, variance: float) -> float:
    """The expected positive part of a Student's t with 4 degrees of freedom: real loads have heavy tails."""
    return (margin + (margin * margin + variance) / np.sqrt(margin * margin + 2 * variance)) / 2


@step(fastmath=FAST_MATH)
def _best_threshold(means: np.ndarray, variances: np.ndarray) -> float:
    """The bound is tightest where one pool is expected above it. The busiest rank is never below 1."""
    low, high = 1.0, max(means.max(), 1.0) + np.sqrt(variances.sum())
    for _ in range(24):
        threshold, pools_above = (low + high) / 2, 0.0
        for pool in range(len(means)):
            margin = means[pool] - threshold
            sine = margin / np.sqrt(margin * margin + 2 * variances[pool])
            pools_above += (2 + 3 * sine - sine**3) / 4  # The derivative of `_expected_above`.
        low, high = (threshold, high) if pools_above > 1 else (low, threshold)
    return low


@step(fastmath=FAST_MATH)
def _measure(
    items: Items, positions: Positions, item_at: np.ndarray, loads: np.ndarray, costs: np.ndarray
) -> float:
    """Sum the pools' loads and costs afresh, and return the threshold."""
    loads.fill(0)
    for position, item in enumerate(item_at):
        for i in range(positions.first_pool[position], positions.first_pool[position + 1]):
            for k in range(_WIDTH):
                loads[positions.pools[i], k] += items.load[item, k]
    means, variances = np.empty(len(costs)), np.empty(len(costs))
    for pool, ranks in enumerate(positions.pool_ranks):
        means[pool], variances[pool] = _moments(loads, pool, loads[pool], 0.0, ranks)
    threshold = _best_threshold(means, variances)
    for pool in range(len(costs)):
        costs[pool] = _expected_above(means[pool] - threshold, variances[pool])
    return threshold


@step(inline="always")
def _draw(counter: int, count: int) -> tuple[int, int, float]:
    """Two positions and a uniform number, by SplitMix64. Numba's generator is slower, and is the user's."""
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    number = int(np.int64(bits >> np.uint64(4)))
    return (number % 2**20) * count >> 20, (number // 2**20 % 2**20) * count >> 20, (number >> 40) / 2**20


@step(inline="always")
def _pools_changed(positions: Positions, one: int, other: int, pools: np.ndarray, signs: np.ndarray) -> int:
    """List the pools that only `one` loads, with sign 1, and those that only `other` does. Count them."""
    i, i_stop = positions.first_pool[one], positions.first_pool[one + 1]
    j, j_stop = positions.first_pool[other], positions.first_pool[other + 1]
    count = 0
    while i < i_stop or j < j_stop:
        mine = positions.pools[i] if i < i_stop else len(pools)
        theirs = positions.pools[j] if j < j_stop else len(pools)
        i += mine <= theirs
        j += theirs <= mine
        if mine != theirs:
            pools[count], signs[count] = min(mine, theirs), 1.0 if mine < theirs else -1.0
            count += 1
    return count


@kernel(fastmath=FAST_MATH)
def anneal(
    items: Items, positions: Positions, ranks: int, most_moved: int, tries: int, seed: int
) -> np.ndarray:
    """The item in each position, after `tries` proposed swaps."""
    item_at = np.arange(len(items.expert))
    holds = np.zeros((positions.holder.max() + 1, items.expert.max() + 1), np.bool_)
    moved = 0
    for item in item_at:
        holds[positions.holder[item], items.expert[item]] = True
        moved += items.moves[item, item]
    pool_count = len(positions.pool_ranks)
    loads, costs = np.empty((pool_count, _WIDTH), np.float32), np.empty(pool_count)
    changed, signs, new_costs = np.empty(pool_count, np.int64), np.empty(pool_count), np.empty(pool_count)
    change = np.empty(_WIDTH, np.float32)

    # Moves have a price, which rises near the limit. Without it, idle swaps would use the limit up.
    price = 0.0
    for stage in range(_STAGES):
        threshold = _measure(items, positions, item_at, loads, costs)
        # The worst pool is left out of the scale: it may hold an expert that no layout can balance.
        temperature = (
            (costs.sum() - costs.max() + 1e-9) / ranks * _HOT * (_COLD / _HOT) ** (stage / (_STAGES - 2))
        )
        if stage == _STAGES - 1:
            temperature = 0.0
        for attempt in range(tries // _STAGES):
            if attempt % _TRIES_PER_PRICE == 0:
                near_limit = temperature > 0 and moved > 0.9 * most_moved - 2
                price = price * 1.02 + temperature / 100 if near_limit else price / 1.02
            one, other, uniform = _draw((seed * _STAGES + stage) * tries + attempt, len(item_at))
            leaving, coming = item_at[one], item_at[other]
            holder, other_holder = positions.holder[one], positions.holder[other]
            if holds[holder, items.expert[coming]] or holds[other_holder, items.expert[leaving]]:
                continue
            moves = items.moves[coming, one] + items.moves[leaving, other]
            moves -= items.moves[leaving, one] + items.moves[coming, other]
            if moved + moves > most_moved:
                continue

            for k in range(_WIDTH):
                change[k] = items.load[coming, k] - items.load[leaving, k]
            rise = price * moves
            count = _pools_changed(positions, one, other, changed, signs)
            for i in range(count):
                mean, variance = _moments(
                    loads, changed[i], change, signs[i], positions.pool_ranks[changed[i]]
                )
                new_costs[i] = _expected_above(mean - threshold, variance)
                rise += new_costs[i] - costs[changed[i]]
            # The first test saves the logarithm for most swaps.
            if rise >= 10 * temperature or rise > -temperature * np.log(1 - uniform):
                continue

            for i in range(count):
                costs[changed[i]] = new_costs[i]
                for k in range(_WIDTH):
                    loads[changed[i], k] += np.float32(signs[i]) * change[k]
            holds[holder, items.expert[leaving]] = holds[other_holder, items.expert[coming]] = False
            holds[holder, items.expert[coming]] = holds[other_holder, items.expert[leaving]] = True
            item_at[one], item_at[other] = coming, leaving
            moved += moves
    return item_at
