"""One thread's scratch memory, and the row combination that most of the kernel's time goes to."""

from typing import Any, NamedTuple

import numpy as np

from quadroute.qp.direct.kernel.vectors import LANES, address, load, store
from quadroute.runtime.kernels import step

CANDIDATES = 4
_VECTORS = 13 + CANDIDATES


class Workspace(NamedTuple):
    """Pointers to rows of `width` numbers. Variables are scaled so that the matrix has a unit diagonal."""

    size: int
    width: int  # size, rounded up to whole vectors; the extra variables stay fixed at zero
    stride: int  # from one row to the next
    capacity: int  # rows in `terms`
    scale: Any  # square root of the diagonal
    unit: Any  # 1 / scale, which is also the scaled row of sum(x) = 1
    linear: Any  # b
    margin: Any  # how negative a gradient must be to free its variable; infinite for a fixed one
    x: Any
    answer: Any  # x in the caller's units
    gradient: Any
    product: Any  # Ax
    free: Any  # 1 or 0
    row: Any
    other: Any
    zeros: Any
    growth: Any  # one number: the reciprocal of the smallest pivot so far
    candidates: Any  # rows of the tableau that were formed ahead
    matrix: Any
    terms: Any  # the tableau's rank-one terms
    weights: Any
    factors: Any  # coefficients for `combine`
    partners: Any  # offset in `terms` of each term's second vector
    offsets: Any  # row offsets for `combine`
    basics: Any  # the basic variable of each eliminated row of B


def allocate(size: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """The memory that `carve` divides."""
    stride, depth = size + 2 * LANES, max(capacity, size)
    numbers = (_VECTORS + size + depth) * stride + (1 + CANDIDATES) * depth + LANES
    return np.empty(numbers), np.empty(3 * depth, np.int64)


@step
def carve(memory: tuple[np.ndarray, np.ndarray], size: int, capacity: int) -> Workspace:
    numbers, integers = memory
    width = -(-size // LANES) * LANES
    # Rows an even number of cache lines apart would compete for a few of the cache's sets.
    stride, depth = width | LANES, len(integers) // 3
    # A vector that straddles two cache lines costs two loads.
    first = address(numbers, -(np.int64(numbers.ctypes.data) // 8) % LANES)
    for i in range(0, _VECTORS * stride, LANES):
        store(first, i, 0.0)
    weights = address(first, (_VECTORS + size + depth) * stride)
    return Workspace(
        size,
        width,
        stride,
        capacity,
        first,
        address(first, stride),
        address(first, 2 * stride),
        address(first, 3 * stride),
        address(first, 4 * stride),
        address(first, 5 * stride),
        address(first, 6 * stride),
        address(first, 7 * stride),
        address(first, 8 * stride),
        address(first, 9 * stride),
        address(first, 10 * stride),
        address(first, 11 * stride),
        address(first, 12 * stride),
        address(first, 13 * stride),
        address(first, _VECTORS * stride),
        address(first, (_VECTORS + size) * stride),
        weights,
        address(weights, depth),
        address(integers, 0),
        address(integers, depth),
        address(integers, 2 * depth),
    )


@step
def combine(out: Any, base: Any, rows: Any, offsets: Any, factors: Any, count: int, width: int) -> None:
    """out = base + the sum of factors[p] times the row at offsets[p]."""
    i = 0
    while i + 4 * LANES <= width:
        # Four sums at once hide the latency of a fused multiply-add.
        first, second = load(base, i), load(base, i + LANES)
        third, fourth = load(base, i + 2 * LANES), load(base, i + 3 * LANES)
        for p in range(count):
            at, factor = offsets[p] + i, factors[p]
            first = first + factor * load(rows, at)
            second = second + factor * load(rows, at + LANES)
            third = third + factor * load(rows, at + 2 * LANES)
            fourth = fourth + factor * load(rows, at + 3 * LANES)
        store(out, i, first)
        store(out, i + LANES, second)
        store(out, i + 2 * LANES, third)
        store(out, i + 3 * LANES, fourth)
        i += 4 * LANES
    while i < width:
        first = load(base, i)
        for p in range(count):
            first = first + factors[p] * load(rows, offsets[p] + i)
        store(out, i, first)
        i += LANES
