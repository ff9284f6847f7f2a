"""Latin routing's operators on the CPU. Only the candidates' rows of the router are ever multiplied."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from quadroute.routers.hashing import scramble
from quadroute.routers.scoring import LOGIT_SCALE
from quadroute.runtime.floats import INLINE, KERNEL, array, exp, load, store, writable
from quadroute.runtime.threads import parallel_for

# Waking a thread costs about as much as this many multiplications.
_GRAIN = 2**18
_NO_INTEGERS, _NO_MASK, _NO_FLOATS = (
    np.empty(0, np.int64),
    np.empty(0, np.bool_),
    np.empty((0, 0), np.float32),
)
_scramble = njit(scramble, **INLINE)


def look_up(starts: Tensor, cells: Tensor, ids: Tensor, positions: Tensor | None) -> Tensor:
    return torch.from_numpy(_candidates(starts, cells, ids, positions, ids.shape[0], 1))


def score_candidates(
    x: Tensor,
    weight: Tensor,
    correction: Tensor,
    starts: Tensor,
    cells: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    mask: Tensor | None,
    length: int,
    top_k: int,
    prior: float,
) -> tuple[Tensor, ...]:
    candidates = _candidates(starts, cells, ids, positions, x.shape[0], length)
    shape = candidates.shape
    logits, scores = np.empty(shape, np.float32), np.empty(shape, np.float32)
    best, counts = np.full((shape[0], top_k), -1, np.int64), np.zeros(weight.shape[0], np.int64)
    parallel_for(_multiply, shape[0], array(x), array(weight), candidates, logits, grain=_grain(x, shape[1]))
    real = _NO_MASK if mask is None else array(mask)
    _rank(candidates, logits, correction.numpy(), np.float32(prior), real, scores, best, counts)
    return tuple(map(torch.from_numpy, (candidates, logits, scores, best, counts)))


def weigh(
    x: Tensor, weight: Tensor, candidates: Tensor, logits: Tensor, experts: Tensor
) -> tuple[Tensor, ...]:
    weights, probabilities = np.zeros(experts.shape, np.float32), _softmax(logits.numpy())
    inputs = (
        array(x),
        array(weight),
        candidates.numpy(),
        logits.numpy(),
        probabilities,
        experts.numpy(),
    )
    forced = np.array(_weigh(*inputs, weights), np.float32)
    return tuple(map(torch.from_numpy, (weights, probabilities, forced)))


def weigh_backward(
    by_weights: Tensor,
    by_probabilities: Tensor | None,
    x: Tensor,
    weight: Tensor,
    candidates: Tensor,
    experts: Tensor,
    weights: Tensor,
    probabilities: Tensor,
) -> tuple[Tensor, Tensor]:
    # Each part of the tokens sums its own gradient of the router, so the result does not depend on timing.
    parts = max(1, min(torch.get_num_threads(), x.shape[0] // _grain(x, 2 * candidates.shape[1])))
    by_x, by_weight = writable(x, *x.shape), np.zeros((parts, *weight.shape), np.float32)
    incoming = array(by_weights), _NO_FLOATS if by_probabilities is None else array(by_probabilities)
    saved = (
        array(x),
        array(weight),
        *(values.numpy(force=True) for values in (candidates, experts, weights, probabilities)),
    )
    parallel_for(_weigh_backward, parts, *incoming, *saved, array(by_x), by_weight)
    return by_x.to(x.dtype), torch.from_numpy(by_weight.sum(0) if parts > 1 else by_weight[0]).to(
        weight.dtype
    )


def _candidates(
    starts: Tensor, cells: Tensor, ids: Tensor | None, positions: Tensor | None, count: int, length: int
) -> np.ndarray:
    candidates = np.empty((count, cells.shape[1]), np.int32)
    keys = (
        _NO_INTEGERS if ids is None else array(ids),
        _NO_INTEGERS if positions is None else array(positions),
    )
    _look_up(starts.numpy(), cells.numpy(), *keys, length, candidates)
    return candidates


def _grain(x: Tensor, rows: int) -> int:
    return _GRAIN // (x.shape[1] * rows) + 1


@njit(cache=True, nogil=True, error_model="numpy")
def _look_up(
    starts: np.ndarray,
    cells: np.ndarray,
    ids: np.ndarray,
    positions: np.ndarray,
    length: int,
    candidates: np.ndarray,
) -> None:
    counted = -1
    for token in range(len(candidates)):
        counted = counted + 1 if counted + 1 < length else 0
        position = positions[token] if len(positions) else counted
        if not len(ids):
            row = position % len(cells)
        elif 0 <= ids[token] < len(starts) - 1:
            first, spread = starts[ids[token]], starts[ids[token] + 1] - starts[ids[token]]
            row = first + (_scramble(position + _scramble(ids[token])) % spread if spread > 1 else 0)
        else:
            row = starts[-1] + _scramble(ids[token]) % (len(cells) - starts[-1])
        for place in range(cells.shape[1]):
            candidates[token, place] = cells[row, place]


@njit(**INLINE)
def _logit(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += np.float32(load(left, column) * load(right, column))
    return total * np.float32(LOGIT_SCALE)


@njit(**KERNEL)
def _multiply(
    start: int, stop: int, x: np.ndarray, weight: np.ndarray, candidates: np.ndarray, logits: np.ndarray
) -> None:
    for token in range(start, stop):
        for place in range(candidates.shape[1]):
            logits[token, place] = _logit(x[token], weight[candidates[token, place]])


@njit(cache=True, nogil=True)
def _rank(
    candidates: np.ndarray,
    logits: np.ndarray,
    correction: np.ndarray,
    prior: np.float32,
    real: np.ndarray,
    scores: np.ndarray,
    best: np.ndarray,
    counts: np.ndarray,
) -> None:
    size, top_k = candidates.shape[1], best.shape[1]
    for token in range(len(candidates)):
        for place in range(size):
            score = (
                logits[token, place]
                + correction[candidates[token, place]]
                + prior * np.float32(place < top_k)
            )
            scores[token, place] = score if score == score else -np.inf
        if len(real) and not real[token]:
            continue
        for place in range(size):
            rank, score = 0, scores[token, place]
            for other in range(size):
                rank += (scores[token, other] > score) | ((scores[token, other] == score) & (other < place))
            if rank < top_k:
                best[token, rank] = candidates[token, place]
                counts[candidates[token, place]] += 1


@njit(**INLINE)
def _place_of(candidates: np.ndarray, token: int, expert: int) -> int:
    found = -1
    for place in range(candidates.shape[1]):
        found = place if candidates[token, place] == expert else found
    return found


@njit(**KERNEL)
def _softmax(logits: np.ndarray) -> np.ndarray:
    """The rows are too short to vectorise, so the exponentials are taken in one flat pass."""
    result = np.empty_like(logits)
    for token in range(len(logits)):
        peak = logits[token, 0]
        for place in range(logits.shape[1]):
            peak = max(peak, logits[token, place])
        for place in range(logits.shape[1]):
            result[token, place] = logits[token, place] - peak
    flat = result.reshape(-1)
    for index in range(len(flat)):
        flat[index] = exp(flat[index])
    for token in range(len(logits)):
        total = np.float32(0)
        for place in range(logits.shape[1]):
            total += result[token, place]
        for place in range(logits.shape[1]):
            result[token, place] /= total
    return result


@njit(**KERNEL)
def _weigh(
    x: np.ndarray,
    weight: np.ndarray,
    candidates: np.ndarray,
    logits: np.ndarray,
    probabilities: np.ndarray,
    experts: np.ndarray,
    weights: np.ndarray,
) -> int:
    top_k, forced = experts.shape[1], 0
    for token in range(len(experts)):
        if experts[token, 0] < 0:
            continue
        first = _place_of(candidates, token, experts[token, 0])
        if top_k == 1 and first >= 0:
            weights[token, 0] = probabilities[token, first]
            continue
        peak, total, is_forced = np.float32(-np.inf), np.float32(0), False
        for pick in range(top_k):
            place = _place_of(candidates, token, experts[token, pick])
            is_forced |= place < 0
            if place >= 0:
                weights[token, pick] = logits[token, place]
            else:
                weights[token, pick] = _logit(x[token], weight[experts[token, pick]])
            peak = max(peak, weights[token, pick])
        for pick in range(top_k):
            weights[token, pick] = exp(weights[token, pick] - peak)
            total += weights[token, pick]
        for place in range(candidates.shape[1] if top_k == 1 else 0):
            total += exp(logits[token, place] - peak)
        for pick in range(top_k):
            weights[token, pick] /= total
        forced += is_forced
    return forced


@njit(**KERNEL)
def _weigh_backward(
    start: int,
    stop: int,
    by_weights: np.ndarray,
    by_probabilities: np.ndarray,
    x: np.ndarray,
    weight: np.ndarray,
    candidates: np.ndarray,
    experts: np.ndarray,
    weights: np.ndarray,
    probabilities: np.ndarray,
    by_x: np.ndarray,
    by_weight: np.ndarray,
) -> None:
    size, parts = candidates.shape[1], len(by_weight)
    by_logit, total = np.empty(size + experts.shape[1], np.float32), np.zeros(x.shape[1], np.float32)
    for part in range(start, stop):
        for token in range(part * len(x) // parts, (part + 1) * len(x) // parts):
            _logit_gradient(
                token, by_weights, by_probabilities, candidates, experts, weights, probabilities, by_logit
            )
            features, out = x[token], by_x[token]
            for place in range(len(by_logit)):
                slope = by_logit[place] * np.float32(LOGIT_SCALE)
                if slope != 0:
                    expert = candidates[token, place] if place < size else experts[token, place - size]
                    row, by_row = weight[expert], by_weight[part, expert]
                    for column in range(len(total)):
                        total[column] += slope * load(row, column)
                        by_row[column] += slope * load(features, column)
            for column in range(len(total)):
                store(out, column, total[column])
                total[column] = 0


@njit(**INLINE)
def _logit_gradient(
    token: int,
    by_weights: np.ndarray,
    by_probabilities: np.ndarray,
    candidates: np.ndarray,
    experts: np.ndarray,
    weights: np.ndarray,
    probabilities: np.ndarray,
    by_logit: np.ndarray,
) -> None:
    """By the logit of each candidate, then of each pick that is not a candidate."""
    size, top_k = candidates.shape[1], experts.shape[1]
    for place in range(len(by_logit)):
        by_logit[place] = 0
    if experts[token, 0] < 0:
        return
    mean, place = np.float32(0), 0
    for pick in range(top_k):
        mean += by_weights[token, pick] * weights[token, pick]
    for pick in range(top_k):
        place = _place_of(candidates, token, experts[token, pick])
        slope = by_weights[token, pick] - (mean if top_k > 1 or place < 0 else 0)
        by_logit[place if place >= 0 else size + pick] = weights[token, pick] * slope
    mean *= 0 if top_k > 1 else 1 - weights[token, 0] if place < 0 else 1
    for place in range(size if len(by_probabilities) else 0):
        mean += by_probabilities[token, place] * probabilities[token, place]
        by_logit[place] += by_probabilities[token, place] * probabilities[token, place]
    for place in range(size):
        by_logit[place] -= mean * probabilities[token, place]
