# mypy: allow-untyped-defs, allow-incomplete-defs
"""Latin routing's operators as Triton kernels, around the dense products of the plain PyTorch ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quadroute.routers import hashing, scoring
from quadroute.routers.scoring_torch import look_up as look_up
from quadroute.routers.scoring_torch import products, products_backward
from quadroute.runtime.blocks_triton import bins_for, count_values, power_of_two

LOGIT_SCALE = tl.constexpr(scoring.LOGIT_SCALE)
LOW_BITS = tl.constexpr(hashing.LOW_BITS)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, hashing.MULTIPLIERS)


def _height(width: int) -> int:
    return max(1, min(64, 2048 // width))


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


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
    count, (rows, size), num_experts = x.shape[0], cells.shape, weight.shape[0]
    dense = products(x, weight)
    candidates, logits, scores = (
        cells.new_empty(count, size),
        dense.new_empty(count, size),
        dense.new_empty(count, size),
    )
    best, load = x.new_empty(count, top_k, dtype=torch.int64), x.new_zeros(num_experts, dtype=torch.int64)
    width = power_of_two(size)
    _score[(-(-count // _height(width)),)](
        dense, correction, starts, cells, *_contiguous(ids, positions, mask),
        candidates, logits, scores, best, load, count, length, starts.shape[0] - 1, rows, prior,
        num_experts, size, top_k, _height(width), width, bins_for(num_experts),
    )  # fmt: skip
    return candidates, logits, scores, best, load


def weigh(
    x: Tensor, weight: Tensor, candidates: Tensor, logits: Tensor, experts: Tensor
) -> tuple[Tensor, ...]:
    (count, size), top_k = logits.shape, experts.shape[1]
    weights, probabilities, forced = (
        logits.new_empty(count, top_k),
        torch.empty_like(logits),
        logits.new_zeros(()),
    )
    _weigh[(-(-count // 16),)](
        x.contiguous(), weight.contiguous(), candidates, logits, experts, weights, probabilities, forced,
        count, x.shape[1], size, top_k, 16, power_of_two(size), power_of_two(top_k),
    )  # fmt: skip
    return weights, probabilities, forced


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
    (count, size), num_experts = candidates.shape, weight.shape[0]
    by_logits, bins = x.new_empty(count, num_experts), power_of_two(num_experts)
    _logit_gradient[(-(-count // _height(bins)),)](
        *_contiguous(by_weights, by_probabilities), candidates, experts, weights, probabilities,
        by_logits, count, num_experts, size, experts.shape[1], _height(bins), bins,
    )  # fmt: skip
    return products_backward(by_logits, x, weight)


@triton.jit
def _scramble(value):
    value = (value & LOW_BITS) * FIRST_MULTIPLIER & LOW_BITS
    value = (value ^ (value >> 15)) * SECOND_MULTIPLIER & LOW_BITS
    return value ^ (value >> 15)


@triton.jit
def _cell(token, live, starts, ids, positions, length, known, rows):
    position = token % length if positions is None else tl.load(positions + token, live, 0)
    if ids is None:
        row = (position % rows + rows) % rows
    else:
        key, owned = tl.load(ids + token, live, 0), tl.load(starts + known)
        listed = (key >= 0) & (key < known)
        first = tl.load(starts + key, listed, owned)
        spread = tl.load(starts + key + 1, listed, rows) - first
        row = (
            first
            + tl.where(listed, _scramble(position + _scramble(key)), _scramble(key)).to(tl.int32) % spread
        )
    return row


@triton.jit(do_not_specialize=["count", "length", "known", "rows"])
def _score(
    dense, correction, starts, cells, ids, positions, mask, candidates, logits, scores, best, load,
    count, length, known, rows, prior,
    EXPERTS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BINS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    place, live = tl.arange(0, WIDTH)[None, :], token < count
    listed, offset = live & (place < SIZE), token * SIZE + place
    expert = tl.load(
        cells + _cell(token, live, starts, ids, positions, length, known, rows) * SIZE + place, listed, 0
    )
    logit = LOGIT_SCALE * tl.load(dense + token * EXPERTS + expert, listed, 0.0)
    score = logit + tl.load(correction + expert) + tl.where(place < TOP_K, prior, 0.0)
    score = tl.where(listed & (score == score), score, -float("inf"))
    tl.store(candidates + offset, expert, listed)
    tl.store(logits + offset, logit, listed)
    tl.store(scores + offset, score, listed)
    mine, other = score[:, :, None], score[:, None, :]
    rank = tl.sum(
        ((other > mine) | ((other == mine) & (place[:, None, :] < place[:, :, None]))).to(tl.int32), 2
    )
    real = live if mask is None else tl.load(mask + token, live, 0) != 0
    tl.store(best + token * TOP_K + rank, tl.where(real, expert, -1), listed & (rank < TOP_K))
    counts = count_values(expert, real & (rank < TOP_K), BINS)
    tl.atomic_add(load + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def _weigh(
    x, weight, candidates, logits, experts, weights, probabilities, forced, count,
    DIM: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    place, slot, live = tl.arange(0, WIDTH)[None, :], tl.arange(0, SLOTS)[None, :], token < count
    listed = live & (place < SIZE)
    candidate = tl.load(candidates + token * SIZE + place, listed, -2)
    logit = tl.where(place < SIZE, tl.load(logits + token * SIZE + place, listed, 0.0), -float("inf"))
    tl.store(probabilities + token * SIZE + place, _softmax(logit), listed)
    picked, off = tl.full((HEIGHT, SLOTS), -float("inf"), tl.float32), tl.zeros((HEIGHT, 1), tl.int32)
    for pick in range(TOP_K):
        expert = tl.load(experts + token * TOP_K + pick, live, -1)
        value = tl.sum(tl.where(candidate == expert, logit, 0.0), 1)[:, None]
        stray = (tl.max((candidate == expert).to(tl.int32), 1)[:, None] == 0) & (expert >= 0)
        if tl.max(stray.to(tl.int32)) > 0:
            value += LOGIT_SCALE * _dots(x + token * DIM, weight + expert * DIM, stray, DIM, HEIGHT)
        picked = tl.where(slot == pick, value, picked)
        off |= stray.to(tl.int32)
    share = 1 / (off + tl.sum(tl.exp(logit - picked), 1)[:, None]) if TOP_K == 1 else _softmax(picked)
    real = tl.load(experts + token * TOP_K, live, -1) >= 0
    tl.store(weights + token * TOP_K + slot, tl.where(real, share, 0.0), live & (slot < TOP_K))
    if tl.sum(off) > 0:
        tl.atomic_add(forced, tl.sum(off).to(tl.float32), sem="relaxed")


@triton.jit
def _softmax(logit):
    scaled = tl.exp(logit - tl.max(logit, 1)[:, None])
    return scaled / tl.sum(scaled, 1)[:, None]


@triton.jit
def _dots(left, right, wanted, DIM: tl.constexpr, HEIGHT: tl.constexpr):
    total = tl.zeros((HEIGHT, 256), tl.float32)
    for first in range(0, DIM, 256):
        column = first + tl.arange(0, 256)[None, :]
        used = wanted & (column < DIM)
        total += tl.load(left + column, used, 0.0).to(tl.float32) * tl.load(right + column, used, 0.0).to(
            tl.float32
        )
    return tl.sum(total, 1)[:, None]


@triton.jit(do_not_specialize=["count"])
def _logit_gradient(
    by_weights, by_probabilities, candidates, experts, weights, probabilities, by_logits, count,
    EXPERTS: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, HEIGHT: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    expert, live = tl.arange(0, BINS)[None, :], token < count
    share = _spread(weights, experts, token, live, TOP_K, HEIGHT, BINS)
    pull = share * _spread(by_weights, experts, token, live, TOP_K, HEIGHT, BINS)
    if TOP_K == 1:
        # A forced expert takes its share from the candidates'; otherwise it is one of them.
        offered = _spread(probabilities, candidates, token, live, SIZE, HEIGHT, BINS)
        stray = tl.where(offered > 0, 0.0, share)
        share = stray + offered * (1 - tl.sum(stray, 1)[:, None])
    gradient = pull - share * tl.sum(pull, 1)[:, None]
    if by_probabilities is not None:
        share = _spread(probabilities, candidates, token, live, SIZE, HEIGHT, BINS)
        pull = share * _spread(by_probabilities, candidates, token, live, SIZE, HEIGHT, BINS)
        gradient += pull - share * tl.sum(pull, 1)[:, None]
    real = tl.load(experts + token * TOP_K, live, -1) >= 0
    tl.store(
        by_logits + token * EXPERTS + expert,
        tl.where(real, LOGIT_SCALE * gradient, 0.0),
        live & (expert < EXPERTS),
    )


@triton.jit
def _spread(values, experts, token, live, SIZE: tl.constexpr, HEIGHT: tl.constexpr, BINS: tl.constexpr):
    """Each token's SIZE values, in the columns of their experts."""
    dense = tl.zeros((HEIGHT, BINS), tl.float32)
    for place in tl.static_range(SIZE):
        expert = tl.load(experts + token * SIZE + place, live, -1)
        dense = tl.where(
            tl.arange(0, BINS)[None, :] == expert, tl.load(values + token * SIZE + place, live, 0.0), dense
        )
    return dense
