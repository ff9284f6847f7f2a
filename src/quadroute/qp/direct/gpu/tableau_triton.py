# mypy: allow-untyped-defs, allow-incomplete-defs
"""Steps on the product-form tableau of `kernel.tableau`, for several problems in lock-step.

Vectors are (problems, width) blocks and per-problem numbers are (problems, 1) columns. The terms live in
scratch memory, each followed by its weight, so registers hold only vectors at any size. Loops with
run-time bounds are `while` loops, because Triton 3.6's interpreter cannot run such a `range` under NumPy 2.4.
"""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
UNROLL = tl.constexpr(4)
PADDING = tl.constexpr(16)


@triton.jit
def pick(values, lanes, index):
    return tl.sum(tl.where(lanes == index, values, 0.0), 1, keep_dims=True)


@triton.jit
def least(values, lanes):
    """Each problem's smallest value, and the first place that holds it."""
    value = tl.min(values, 1, keep_dims=True)
    place = tl.min(tl.where(values == value, lanes, 1 << 20), 1, keep_dims=True)
    return value, tl.where(place == 1 << 20, 0, place)


@triton.jit
def any_of(flags):
    return tl.max(tl.max(flags.to(tl.int32), 1), 0) > 0


@triton.jit
def load_scale(matrix, lanes, inside, size, DTYPE: tl.constexpr):
    """The diagonal's square root. A zero on the diagonal borrows the smallest scale of the others."""
    diagonal = tl.abs(tl.load(matrix + lanes * (size + 1), mask=inside, other=0.0).to(tl.float64))
    smallest = tl.min(tl.where(diagonal > 0, diagonal, INF), 1, keep_dims=True)
    return tl.sqrt(tl.maximum(diagonal, tl.where(smallest < INF, smallest, 1.0))).to(DTYPE)


@triton.jit
def matrix_row(matrix, j, lanes, mask, size, unit):
    row = tl.load(matrix + j * size + lanes, mask=mask, other=0.0).to(unit.dtype)
    return row * unit * pick(unit, lanes, j)


@triton.jit
def append(terms, count, lanes, term, weight, WIDTH: tl.constexpr):
    tl.store(terms + count * (WIDTH + PADDING) + lanes, term)
    tl.store(terms + count * (WIDTH + PADDING) + WIDTH + lanes, weight, mask=lanes == 0)
    # Other threads read what this one wrote.
    tl.debug_barrier()


@triton.jit
def tableau_row(row, terms, count, j, lanes, active, SIMPLEX: tl.constexpr, WIDTH: tl.constexpr):
    """Add the terms to row j of the matrix. On the simplex, terms 0 and 1 are each other's partners."""
    first = 0
    while first < count:
        for offset in tl.static_range(UNROLL):
            p = first + offset
            term, used = terms + p * (WIDTH + PADDING), active & (p < count)
            factor = tl.load(term + WIDTH, mask=used, other=0.0) * tl.load(term + j, mask=used, other=0.0)
            if SIMPLEX and offset < 2:
                term = terms + tl.where(first == 0, 1 - offset, p) * (WIDTH + PADDING)
            row += factor * tl.load(term + lanes, mask=used, other=0.0)
        first += UNROLL
    return row


@triton.jit
def eliminate_sum(gradient, support, lanes, scale):
    """Returns the basic variable of sum(x) = 1, which is the one of smallest scale, and the multiplier."""
    basic_scale, basic = least(tl.where(support, scale, INF), lanes)
    multiplier = tl.where(basic_scale < INF, -pick(gradient * scale, lanes, basic), 0.0)
    return basic, multiplier


@triton.jit
def open_simplex(matrix, terms, basic, lanes, inside, size, scale, unit, WIDTH: tl.constexpr):
    """Write the pair of terms that makes `basic` follow the other variables."""
    constraint = tl.where(lanes == basic, 1.0, unit * pick(scale, lanes, basic))
    row = matrix_row(matrix, basic, lanes, inside, size, unit)
    partner = row - 0.5 * pick(row, lanes, basic) * constraint - tl.where(lanes == basic, 1.0, 0.0)
    weight = tl.full(basic.shape, -1.0, unit.dtype)
    append(terms, 0, lanes, constraint, weight, WIDTH)
    append(terms, 1, lanes, partner, weight, WIDTH)


@triton.jit
def descend(
    matrix, terms, x, gradient, free, margin, unit, lanes, inside, active, pivots, size, budget,
    EPSILON: tl.constexpr, FLAT: tl.constexpr, SIMPLEX: tl.constexpr,
    WIDTH: tl.constexpr, CAPACITY: tl.constexpr,
):  # fmt: skip
    """Pivot until no gradient is negative. Returns x, the pivots, and which problems met an endless ray.

    A problem also stops if the simplex's last free variable reaches zero; the next round picks another.
    """
    count = 2 if SIMPLEX else 0
    largest = tl.max(x, 1, keep_dims=True)
    spare = tl.zeros(active.shape, tl.int32)
    endless = spare > 0
    going = any_of(active)
    while going & (count < CAPACITY):
        # A positive variable that is not yet free must move before any other.
        price, j = least(tl.where(free, 1.0, tl.where(x > 0, -INF, gradient + margin)), lanes)
        active = active & (price < -4 * EPSILON * largest) & (pivots < budget)
        going = any_of(active)
        if going:
            row = matrix_row(matrix, j, lanes, inside & active, size, unit)
            row = tableau_row(row, terms, count, j, lanes, active, SIMPLEX, WIDTH)
            slope, diagonal, before = pick(gradient, lanes, j), pick(row, lanes, j), pick(x, lanes, j)
            curved = diagonal > FLAT
            rises = (slope < 0) & (curved | (slope < -100 * (EPSILON * largest + pick(margin, lanes, j))))
            length = tl.where(curved, tl.abs(slope / diagonal), INF)
            length = tl.where(rises, length, tl.minimum(length, before))
            row_rate = tl.where(rises, row, -row)
            reach, blocker = least(tl.where(free & (row_rate > 0), x / row_rate, INF), lanes)
            blocked = active & (reach < length)
            length = tl.minimum(length, reach)
            endless |= active & ~(length < INF)
            active = active & (length < INF)
            length = tl.where(active, length, 0.0)
            after = tl.where(rises, before + length, before - length)
            gradient += length * row_rate
            x = tl.where(lanes == j, after, tl.maximum(tl.where(free, x - length * row_rate, x), 0.0))
            largest = tl.maximum(largest, after)
            frees = active & ~blocked & (after > 0)
            pivots += (active & ((before == 0) | (after == 0))).to(tl.int32) + blocked.to(tl.int32)
            gradient = tl.where((lanes == j) & ~curved & ~rises, tl.maximum(gradient, 0.0), gradient)
            term = tl.where(lanes == j, row - 1, row)
            if any_of(blocked):
                other = matrix_row(matrix, blocker, lanes, inside & blocked, size, unit)
                other = tableau_row(other, terms, count, blocker, lanes, blocked, SIMPLEX, WIDTH)
                leaving = blocked & (lanes == blocker)
                diagonal = tl.where(blocked, pick(other, lanes, blocker) - 2, diagonal)
                term = tl.where(blocked, tl.where(leaving, other - 1, other), term)
                x, gradient = tl.where(leaving, 0.0, x), tl.where(leaving, 0.0, gradient)
                free = free & ~leaving
                active = active & ~(blocked & ((spare == 0) | (diagonal >= 0)))
            free = free | (frees & (lanes == j))
            spare += frees.to(tl.int32) - blocked.to(tl.int32)
            changed = active & (frees | blocked)
            weight = tl.where(changed, -1 / diagonal, 0.0)
            append(terms, count, lanes, tl.where(changed, term, 0.0), weight, WIDTH)
            count += 1
    return x, pivots, endless
