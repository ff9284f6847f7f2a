# mypy: allow-untyped-defs, allow-incomplete-defs
"""Seating on a GPU: all blocks list their options at once, then one program for each group seats them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from quadroute.routers.seats import seats
from quadroute.runtime.blocks_triton import bins_for, count_values, power_of_two

PER_MILLE = tl.constexpr(seats.PER_MILLE)
SCORE_UNIT = tl.constexpr(seats.SCORE_UNIT)
SCORE_LIMIT = tl.constexpr(seats.SCORE_LIMIT)
LABEL_SPAN = tl.constexpr(seats.LABEL_SPAN)
OWN_SCORE = tl.constexpr(seats.OWN_SCORE)
CLOSED = tl.constexpr(seats.CLOSED)
GROUP_SPARE = tl.constexpr(seats.GROUP_SPARE)
GROUP_BLOCKS = tl.constexpr(seats.GROUP_BLOCKS)
BLOCK_SHARE = tl.constexpr(seats.BLOCK_SHARE)
PRICED_SPARE = tl.constexpr(seats.PRICED_SPARE)
FIRST_PRICE = tl.constexpr(seats.FIRST_PRICE)
LAST_PRICE = tl.constexpr(seats.LAST_PRICE)
_PROGRAMS = 1024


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
    items, size = scores.shape
    load = scores.new_empty(labels, dtype=torch.int64)
    chosen = scores.new_empty((items, picks), dtype=torch.int64)
    if items == 0:
        return chosen, load.zero_()
    if order is not None:
        chosen.fill_(-1)
    limit, width = seats.block_limit(size, picks), power_of_two(size + picks)
    offers = scores.new_empty((2, items, width), dtype=torch.int32)
    queue = order, count, items, rows, factor
    sizes = size, picks, labels, limit, width, bins_for(labels)
    _list_options[(min(_PROGRAMS, -(-items // 32)),)](
        scores.contiguous(), candidates.contiguous(), offers, load, *queue, *sizes, num_warps=8
    )
    _seat_group[(-(-items // (limit * seats.GROUP_BLOCKS)),)](
        offers, chosen, load, *queue, *sizes, power_of_two(picks), num_warps=8
    )
    return chosen, load


@triton.jit
def _layout(
    count, total, factor, SIZE: tl.constexpr, PICKS: tl.constexpr, LABELS: tl.constexpr, LIMIT: tl.constexpr
):
    """The items to seat, a group's spare seats, and the lengths of a block and of a group."""
    items = total.to(tl.int64) if count is None else tl.load(count).to(tl.int64)
    capacity = tl.maximum(tl.cdiv(items * PICKS * factor, LABELS * PER_MILLE), PICKS * tl.cdiv(items, LABELS))
    spare = capacity - tl.cdiv(items * PICKS, LABELS)
    groups = tl.maximum(1, tl.minimum(spare // GROUP_SPARE, tl.cdiv(items, LIMIT * GROUP_BLOCKS)))
    spare //= groups
    block = spare * tl.minimum(spare, GROUP_SPARE) * LABELS // (GROUP_SPARE * BLOCK_SHARE * SIZE)
    block = tl.maximum(1, tl.minimum(LIMIT, block))
    length = tl.maximum(1, tl.cdiv(items, groups * block)) * block
    return items.to(tl.int32), spare.to(tl.int32), block.to(tl.int32), length.to(tl.int32)


@triton.jit
def _item(order, turn, live, total, rows):
    if order is None:
        item = (turn % rows * (total // rows) + turn // rows).to(tl.int64)
    else:
        item = tl.load(order + turn, live, 0)
    return item


@triton.jit(do_not_specialize=["total", "rows", "factor"])
def _list_options(
    scores, candidates, offers, load, order, count, total, rows, factor,
    SIZE: tl.constexpr, PICKS: tl.constexpr, LABELS: tl.constexpr, LIMIT: tl.constexpr,
    WIDTH: tl.constexpr, BINS: tl.constexpr,
):  # fmt: skip
    """For each candidate, then each own seat: its key, and the free seats that it needs to be open."""
    items, _, block, _ = _layout(count, total, factor, SIZE, PICKS, LABELS, LIMIT)
    lane, place = tl.arange(0, LIMIT), tl.arange(0, WIDTH)[None, :]
    if tl.program_id(0) == 0:
        tl.store(load + tl.arange(0, BINS), 0, tl.arange(0, BINS) < LABELS)
    first = tl.program_id(0) * block
    while first < items:
        turn = first + lane
        live = (lane < block) & (turn < items)
        row = _item(order, turn, live, total, rows) * SIZE
        listed = live[:, None] & (place < SIZE)
        own = (turn % LABELS * PICKS % LABELS)[:, None]
        label = tl.load(candidates + row[:, None] + place, listed, 0)
        label = tl.where(place < SIZE, label, (own + place - SIZE) % LABELS)
        repeated = tl.zeros((LIMIT, WIDTH), tl.int32)
        for column in range(SIZE):
            other = tl.load(candidates + row + column, live, -1)
            repeated += (label == other[:, None]).to(tl.int32)
        claims = _earlier_claims(candidates + row, live, label, SIZE, LABELS, LIMIT, WIDTH, BINS)
        scaled = tl.load(scores + row[:, None] + place, listed, 0.0) * SCORE_UNIT
        score = tl.where(scaled > -SCORE_LIMIT, tl.minimum(scaled, SCORE_LIMIT), -SCORE_LIMIT).to(tl.int32)
        key = tl.where(place < SIZE, score, OWN_SCORE - place) * LABEL_SPAN + label
        key = tl.where((place < SIZE) | ((place < SIZE + PICKS) & (repeated == 0)), key, CLOSED)
        needs = tl.where((label - own + LABELS) % LABELS < PICKS, 0, claims + 1)
        target = offers + turn[:, None].to(tl.int64) * WIDTH + place
        tl.store(target, key, live[:, None])
        tl.store(target + total.to(tl.int64) * WIDTH, needs, live[:, None])
        first += tl.num_programs(0) * block


@triton.jit
def _earlier_claims(
    rows, live, label, SIZE: tl.constexpr, LABELS: tl.constexpr, LIMIT: tl.constexpr, WIDTH: tl.constexpr,
    BINS: tl.constexpr,
):  # fmt: skip
    """How many earlier items of the block have each label as a candidate, 32 labels at a time."""
    claims = tl.zeros((LIMIT, WIDTH), tl.int32)
    for low in range(0, LABELS, 32):
        named = tl.zeros((LIMIT, 32), tl.int32)
        for column in range(SIZE):
            named += (tl.load(rows + column, live, -1)[:, None] == low + tl.arange(0, 32)[None, :]).to(
                tl.int32
            )
        earlier = tl.gather(tl.cumsum(named, 0) - named, label & 31, 1)
        claims = tl.where((label & -32) == low, earlier, claims)
    return claims


@triton.jit(do_not_specialize=["total", "rows", "factor"])
def _seat_group(
    offers, chosen, load, order, count, total, rows, factor,
    SIZE: tl.constexpr, PICKS: tl.constexpr, LABELS: tl.constexpr, LIMIT: tl.constexpr,
    WIDTH: tl.constexpr, BINS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    items, spare, block, length = _layout(count, total, factor, SIZE, PICKS, LABELS, LIMIT)
    lane, bins, slot = tl.arange(0, LIMIT), tl.arange(0, BINS), tl.arange(0, SLOTS)[None, :]
    start = tl.program_id(0) * length
    stop = tl.minimum(start + length, items)
    free, got = tl.full((BINS,), 0, tl.int32) + spare, tl.zeros((BINS,), tl.int32)
    first, plenty = start, tl.minimum(spare, PRICED_SPARE)
    key, needs = _read_options(offers, first + lane, (lane < block) & (first + lane < stop), total, WIDTH)
    while first < stop:
        turn = first + lane
        live = (lane < block) & (turn < stop)
        # Read ahead, so that the wait for memory overlaps this block's work.
        next_key, next_needs = _read_options(
            offers, turn + block, (lane < block) & (turn + block < stop), total, WIDTH
        )
        progress = (first - start) * 16 // length
        gain = FIRST_PRICE + LAST_PRICE * progress * progress * progress // 4096
        gain = gain * plenty * plenty * plenty // (PRICED_SPARE * PRICED_SPARE * PRICED_SPARE)
        price = tl.minimum(gain * tl.minimum(spare + 2, 4096) // (free + 2), SCORE_LIMIT)
        state = price * LABEL_SPAN + tl.minimum(free, LABEL_SPAN - 1)
        seen = tl.reshape(
            tl.gather(state, tl.reshape(key & (LABEL_SPAN - 1), (LIMIT * WIDTH,)), 0), (LIMIT, WIDTH)
        )
        priced = tl.where(tl.arange(0, WIDTH)[None, :] < SIZE, key - (seen & -LABEL_SPAN), key)
        picked = _best(tl.where((seen & (LABEL_SPAN - 1)) >= needs, priced, CLOSED), PICKS, LIMIT, SLOTS)
        kept = live[:, None] & (slot < PICKS)
        tl.store(chosen + _item(order, turn, live, total, rows)[:, None] * PICKS + slot, picked, kept)
        taken = count_values(picked, kept, BINS)
        released = tl.minimum(block, stop - first) * PICKS
        behind = (bins - first % LABELS * PICKS % LABELS + LABELS) % LABELS
        free += (released - behind + LABELS - 1) // LABELS - taken
        got += taken
        key, needs = next_key, next_needs
        first += block
    tl.atomic_add(load + bins, got.to(tl.int64), bins < LABELS)


@triton.jit
def _read_options(offers, turn, live, total, WIDTH: tl.constexpr):
    source = offers + turn[:, None].to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(source, live[:, None], CLOSED), tl.load(
        source + total.to(tl.int64) * WIDTH, live[:, None], 0
    )


@triton.jit
def _best(key, PICKS: tl.constexpr, LIMIT: tl.constexpr, SLOTS: tl.constexpr):
    picked = tl.zeros((LIMIT, SLOTS), tl.int32)
    for pick in tl.static_range(PICKS):
        best = tl.max(key, 1)[:, None]
        picked = tl.where(tl.arange(0, SLOTS)[None, :] == pick, best & (LABEL_SPAN - 1), picked)
        key = tl.where(key == best, CLOSED, key)
    return picked
