"""Swap items between positions, by simulated annealing, so that no pool of positions is likely to be overloaded.

For any threshold, the expected busiest pool is at most the threshold plus the sum, over pools, of the expected
load above it. That sum is the cost. Unlike a sum of squares, it lets a pool whose load varies carry less.
"""

from typing import NamedTuple

import numpy as np

from quadroute.placement.traffic import FACTORS
from quadroute.runtime.kernels import FAST_MATH, kernel, step

_STAGES = 24
# Temperatures, as shares of the mean cost of a pool.
_HOT, _COLD = 0.3, 0.003
_WIDTH = 1 + FACTORS


class Items(NamedTuple):
    load: np.ndarray  # (items, 1 + FACTORS) float32: the mean, then the factors
    noise: np.ndarray  # (items,)
    expert: np.ndarray  # (items,); a rank may hold only one item of an expert


class Positions(NamedTuple):
    rank: np.ndarray  # (positions,)
    first_pool: np.ndarray  # (positions + 1,): where each position's part of `pools` starts
    pools: np.ndarray  # The pools that each position loads, ascending
    pool_ranks: np.ndarray  # (pools,): how many ranks share the pool's load


class Limit(NamedTuple):
    moves: np.ndarray  # (items, positions): the slots that change if the item takes the position
    most: int


class _Pools(NamedTuple):
    load: np.ndarray
    noise: np.ndarray
    cost: np.ndarray
    share: np.ndarray


@step(fastmath=FAST_MATH, inline="always")
def _overload(above: float, variance: float) -> float:
    """The expected positive part of a Student's t with 4 degrees of freedom: real loads have heavy tails."""
    return 0.5 * (above + (above * above + variance) / np.sqrt(above * above + 2 * variance + 1e-30))


@step(fastmath=FAST_MATH, inline="always")
def _cost_after(
    pools: _Pools, pool: int, change: np.ndarray, noise: float, sign: float, threshold: float
) -> float:
    squares = np.float32(0)
    for k in range(_WIDTH):
        value = pools.load[pool, k] + np.float32(sign) * change[k]
        squares += value * value if k else np.float32(0)
    share = pools.share[pool]
    mean = (pools.load[pool, 0] + sign * change[0]) * share
    return _overload(mean - threshold, max(squares + pools.noise[pool] + sign * noise, 0.0) * share * share)


@step(fastmath=FAST_MATH)
def _measure(items: Items, positions: Positions, item_at: np.ndarray, pools: _Pools) -> float:
    """Sum the pools afresh. Return the threshold that gives the tightest bound."""
    pools.load[:], pools.noise[:] = 0, 0
    for position, item in enumerate(item_at):
        for pool in positions.pools[positions.first_pool[position] : positions.first_pool[position + 1]]:
            pools.noise[pool] += items.noise[item]
            for k in range(_WIDTH):
                pools.load[pool, k] += items.load[item, k]

    # It is tightest where one pool is expected above the threshold. The busiest rank is never below 1.
    nothing = np.zeros(_WIDTH, np.float32)
    low, high = 0.0, np.log(len(item_at) + 1.0)
    for _ in range(20):
        middle = (low + high) / 2
        threshold, expected_above = np.exp(middle), 0.0
        for pool in range(len(pools.cost)):
            pools.cost[pool] = _cost_after(pools, pool, nothing, 0.0, 1.0, threshold)
            expected_above += (
                pools.cost[pool] - _cost_after(pools, pool, nothing, 0.0, 1.0, threshold + 1e-6)
            ) / 1e-6
        low, high = (middle, high) if expected_above > 1 else (low, middle)
    return threshold


@step(inline="always")
def _random_bits(counter: int) -> np.uint64:
    """SplitMix64. Numba's own generator is slower, and its state is the user's."""
    bits = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel(fastmath=FAST_MATH)
def anneal(
    items: Items,
    positions: Positions,
    limit: Limit,
    item_at: np.ndarray,
    tries: int,
    hot: float,
    cold: float,
    seed: int,
) -> float:
    """Improve `item_at`, the item in each position, by `tries` proposed swaps. Return the bound."""
    count, pool_count = len(item_at), len(positions.pool_ranks)
    pools = _Pools(
        np.empty((pool_count, _WIDTH), np.float32),
        np.empty(pool_count),
        np.empty(pool_count),
        1 / positions.pool_ranks,
    )
    holds = np.zeros((positions.rank.max() + 1, items.expert.max() + 1), np.bool_)
    moved = 0
    for position, item in enumerate(item_at):
        holds[positions.rank[position], items.expert[item]] = True
        moved += limit.moves[item, position]
    change = np.empty(_WIDTH, np.float32)
    touched, signs, costs = np.empty(pool_count, np.int64), np.empty(pool_count), np.empty(pool_count)
    counter = seed << 40
    price = 0.0

    for stage in range(_STAGES):
        threshold = _measure(items, positions, item_at, pools)
        scale = np.sort(pools.cost)[:-1].sum() / (positions.rank.max() + 1) + 1e-9
        temperature = scale * hot * (cold / hot) ** (stage / (_STAGES - 2)) if stage < _STAGES - 1 else 0.0
        for attempt in range(tries // _STAGES):
            if attempt % 256 == 0:
                price = (
                    price * 1.02 + 1e-3 * temperature
                    if moved > 0.9 * limit.most - 2 and temperature
                    else price / 1.02
                )
            counter += 1
            bits = _random_bits(counter)
            one = np.int64(bits & np.uint64(0xFFFFF)) * count >> 20
            other = np.int64(bits >> np.uint64(20) & np.uint64(0xFFFFF)) * count >> 20
            leaving, coming = item_at[one], item_at[other]
            rank, other_rank = positions.rank[one], positions.rank[other]
            if holds[rank, items.expert[coming]] or holds[other_rank, items.expert[leaving]]:
                continue
            moves = limit.moves[coming, one] + limit.moves[leaving, other]
            moves -= limit.moves[leaving, one] + limit.moves[coming, other]
            if moves > 0 and moved + moves > limit.most:
                continue

            for k in range(_WIDTH):
                change[k] = items.load[coming, k] - items.load[leaving, k]
            noise = items.noise[coming] - items.noise[leaving]
            i, i_stop = positions.first_pool[one], positions.first_pool[one + 1]
            j, j_stop = positions.first_pool[other], positions.first_pool[other + 1]
            rise, size = price * moves, 0
            while i < i_stop or j < j_stop:
                mine = positions.pools[i] if i < i_stop else pool_count
                theirs = positions.pools[j] if j < j_stop else pool_count
                i += mine <= theirs
                j += theirs <= mine
                if mine != theirs:
                    pool, sign = min(mine, theirs), 1.0 if mine < theirs else -1.0
                    touched[size], signs[size] = pool, sign
                    costs[size] = _cost_after(pools, pool, change, noise, sign, threshold)
                    rise += costs[size] - pools.cost[pool]
                    size += 1
            if rise >= 12 * temperature:
                continue
            if rise > 0 and np.exp(-rise / temperature) * 2**24 < bits >> np.uint64(40):
                continue

            for n in range(size):
                pools.cost[touched[n]] = costs[n]
                pools.noise[touched[n]] += signs[n] * noise
                for k in range(_WIDTH):
                    pools.load[touched[n], k] += np.float32(signs[n]) * change[k]
            holds[rank, items.expert[leaving]] = holds[other_rank, items.expert[coming]] = False
            holds[rank, items.expert[coming]] = holds[other_rank, items.expert[leaving]] = True
            item_at[one], item_at[other] = coming, leaving
            moved += moves
    return _measure(items, positions, item_at, pools) + pools.cost.sum()
