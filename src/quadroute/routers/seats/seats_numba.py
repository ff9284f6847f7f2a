"""Seating on the CPU."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from quadroute.routers.seats import seats
from quadroute.routers.seats.seats import (
    BLOCK_SHARE,
    CLOSED,
    FIRST_PRICE,
    GROUP_BLOCKS,
    GROUP_SPARE,
    LABEL_SPAN,
    LAST_PRICE,
    PRICED_SPARE,
    SCORE_LIMIT,
    SCORE_UNIT,
)


def seat(
    scores: Tensor,
    candidates: Tensor,
    order: Tensor | None,
    count: Tensor | None,
    rows: int,
    picks: int,
    labels: int,
    factor: int,
) -> tuple[Tensor, Tensor]:
    if order is None:
        queue = np.arange(len(scores)).reshape(rows, len(scores) // max(rows, 1)).T.ravel()
    else:
        queue = order.contiguous().numpy()[:count]
    spare = seats.seat_count(len(queue), picks, labels, factor) + len(queue) * picks // -labels
    chosen, load = np.full((len(scores), picks), -1, np.int64), np.zeros(labels, np.int64)
    limit = seats.block_limit(scores.shape[1], picks)
    arrays = scores.contiguous().numpy(), candidates.contiguous().numpy()
    _seat_groups(*arrays, queue, spare, limit, chosen, load)
    return torch.from_numpy(chosen), torch.from_numpy(load)


@njit(cache=True, nogil=True, error_model="numpy")
def _seat_groups(
    scores: np.ndarray,
    candidates: np.ndarray,
    queue: np.ndarray,
    spare: int,
    limit: int,
    chosen: np.ndarray,
    load: np.ndarray,
) -> None:
    items, size, picks, labels = len(queue), scores.shape[1], chosen.shape[1], len(load)
    groups = max(1, min(spare // GROUP_SPARE, -(-items // (limit * GROUP_BLOCKS))))
    spare //= groups
    block = max(1, min(limit, spare * min(spare, GROUP_SPARE) * labels // (GROUP_SPARE * BLOCK_SHARE * size)))
    length = max(1, -(-items // (groups * block))) * block
    free, unclaimed, price = (
        np.empty(labels, np.int64),
        np.empty(labels, np.int64),
        np.empty(labels, np.int64),
    )
    keys = np.empty(size, np.int64)
    own = 0
    for start in range(0, items, length):
        free[:] = spare
        for first in range(start, min(start + length, items), block):
            progress = (first - start) * 16 // length
            gain = (
                (FIRST_PRICE + LAST_PRICE * progress**3 // 16**3)
                * min(spare, PRICED_SPARE) ** 3
                // PRICED_SPARE**3
            )
            for label in range(labels):
                unclaimed[label] = free[label]
                price[label] = min(gain * min(spare + 2, 4096) // (free[label] + 2), SCORE_LIMIT)
            for item in queue[first : min(first + block, start + length)]:
                for place in range(size):
                    label = candidates[item, place]
                    is_open = unclaimed[label] > 0 or _holds(own, label, picks, labels)
                    key = (_rounded(scores[item, place]) - price[label]) * LABEL_SPAN + label
                    keys[place] = key if is_open else CLOSED
                    unclaimed[label] -= 1
                taken = _take_best(keys, chosen, item)
                if taken < picks:
                    _take_own(own, labels, candidates[item], chosen[item], taken)
                for pick in range(picks):
                    free[chosen[item, pick]] -= 1
                    load[chosen[item, pick]] += 1
                    free[own] += 1
                    own = own + 1 if own + 1 < labels else 0


@njit(inline="always")
def _holds(own: int, label: int, picks: int, labels: int) -> bool:
    return (label - own if label >= own else label - own + labels) < picks


@njit(inline="always")
def _rounded(score: float) -> int:
    scaled = score * SCORE_UNIT
    return int(min(scaled, SCORE_LIMIT)) if scaled > -SCORE_LIMIT else -SCORE_LIMIT


@njit(inline="always")
def _take_best(keys: np.ndarray, chosen: np.ndarray, item: int) -> int:
    ceiling = -CLOSED
    for pick in range(chosen.shape[1]):
        best = CLOSED
        for place in range(len(keys)):
            best = max(best, keys[place] if keys[place] < ceiling else CLOSED)
        if best == CLOSED:
            return pick
        chosen[item, pick] = best & (LABEL_SPAN - 1)
        ceiling = best
    return int(chosen.shape[1])


@njit(cache=True, nogil=True)
def _take_own(own: int, labels: int, candidates: np.ndarray, chosen: np.ndarray, taken: int) -> None:
    for seat in range(own, own + len(chosen)):
        is_new = taken < len(chosen)
        for label in candidates:
            is_new &= label != seat % labels
        if is_new:
            chosen[taken] = seat % labels
            taken += 1
