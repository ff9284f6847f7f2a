# mypy: allow-untyped-defs, allow-incomplete-defs
"""The kernels: check the matrices, solve and certify, and solve the backward pass's system."""

import triton
import triton.language as tl

from quadroute.qp import precision, status
from quadroute.qp.direct.gpu.tableau_triton import (
    INF,
    PADDING,
    UNROLL,
    any_of,
    append,
    descend,
    eliminate_sum,
    least,
    load_scale,
    matrix_row,
    open_simplex,
    pick,
    tableau_row,
)

OPTIMAL, STALLED = tl.constexpr(status.OPTIMAL), tl.constexpr(status.STALLED)
PIVOT_LIMIT, INFEASIBLE = tl.constexpr(status.PIVOT_LIMIT), tl.constexpr(status.INFEASIBLE)
UNBOUNDED, NOT_FINITE = tl.constexpr(status.UNBOUNDED), tl.constexpr(status.NOT_FINITE)
NOT_SYMMETRIC, NOT_CONVEX = tl.constexpr(status.NOT_SYMMETRIC), tl.constexpr(status.NOT_CONVEX)
ASYMMETRY, LARGE_OFFSET = tl.constexpr(precision.ASYMMETRY), tl.constexpr(precision.LARGE_OFFSET)
DOUBLE_FLOOR, SINGLE_FLOOR = tl.constexpr(precision.DOUBLE.floor), tl.constexpr(precision.SINGLE.floor)
REACH, LEAST_SHARE = tl.constexpr(precision.SINGLE.reach), tl.constexpr(precision.LEAST_SHARE)


@triton.jit(do_not_specialize=["count"])
def check_kernel(A, symmetric, verdicts, count, size, slack, PROBLEMS: tl.constexpr, WIDTH: tl.constexpr):
    """Write each matrix's symmetric part and a status. The test for convexity is a Cholesky elimination."""
    which = tl.program_id(0).to(tl.int64) * PROBLEMS + tl.arange(0, PROBLEMS)
    lanes = tl.arange(0, WIDTH)[None, :]
    inside = (which[:, None] < count) & (lanes < size)
    unit = 1 / load_scale(A + which[:, None] * size * size, lanes, inside, size, A.dtype.element_ty)
    down, across, mask = lanes[:, :, None], lanes[:, None, :], inside[:, :, None] & inside[:, None, :]
    first = which[:, None, None] * size * size
    given = tl.load(A + first + down * size + across, mask=mask, other=0.0)
    skew = given - tl.load(A + first + across * size + down, mask=mask, other=0.0)
    tile = given - 0.5 * skew
    tl.store(symmetric + first + down * size + across, tile, mask=mask)
    skew = tl.abs(skew) * unit[:, :, None] * unit[:, None, :]
    faults = tl.where(skew < INF, tl.where(skew > ASYMMETRY, 1, 0), 2)
    fault = tl.max(tl.max(faults, 2), 1)
    tile = tile * unit[:, :, None] * unit[:, None, :] + tl.where(down == across, slack, 0.0)
    convex = fault == 0
    j = 0
    while j < size:
        row = tl.sum(tl.where(down == j, tile, 0.0), 1)
        pivot = pick(row, lanes, j)
        convex &= tl.reshape(pivot, [PROBLEMS]) > 0
        tile -= row[:, :, None] * (row / pivot)[:, None, :]
        j += 1
    verdict = tl.where(
        fault == 2, NOT_FINITE, tl.where(fault == 1, NOT_SYMMETRIC, tl.where(convex, 0, NOT_CONVEX))
    )
    tl.store(verdicts + which, verdict, mask=which < count)


@triton.jit
def _load_linear(b, lanes, inside, scale, SIMPLEX: tl.constexpr):
    """Returns b less its offset, that offset, the simplex's best vertex, and a status."""
    values = tl.load(b + lanes, mask=inside, other=-INF).to(tl.float64)
    broken = tl.max(tl.where(values < INF, 0, 1), 1, keep_dims=True) > 0
    diagonal = scale.to(tl.float64) * scale
    lowest, vertex = least(0.5 * diagonal - values, lanes)
    verdict, offset = tl.where(broken, NOT_FINITE, OPTIMAL), tl.zeros(lowest.shape, tl.float64)
    if SIMPLEX:
        verdict = tl.where(~broken & (lowest == INF), INFEASIBLE, verdict)
        offset = pick(values, lanes, vertex)
        is_large = (tl.abs(offset) > pick(diagonal, lanes, vertex) * LARGE_OFFSET) & (verdict == OPTIMAL)
        offset = tl.where(is_large, offset, 0.0)
    return values - offset, offset, vertex, verdict


@triton.jit
def _fresh_product(matrix, terms, answer, lanes, inside, active, size):
    """A times the answer, from the matrix itself. Scratch memory turns the lanes into scalars."""
    tl.debug_barrier()
    tl.store(terms + lanes, answer)
    tl.debug_barrier()
    product = tl.zeros(answer.shape, answer.dtype)
    first = 0
    while first < size:
        for offset in tl.static_range(UNROLL):
            j = first + offset
            factor = tl.load(terms + j, mask=active & (j < size), other=0.0)
            row = tl.load(matrix + j * size + lanes, mask=inside & (factor != 0), other=0.0)
            product += factor * row.to(answer.dtype)
        first += UNROLL
    tl.debug_barrier()
    return product


@triton.jit
def _measure(
    x,
    product,
    gradient,
    linear,
    pull,
    allowed,
    FLOOR: tl.constexpr,
    FLAT: tl.constexpr,
    SIMPLEX: tl.constexpr,
):
    """The objective, and the residual of `quadroute.qp.certificate`. `pull` is B'v."""
    curvature, gain = tl.sum(x * product, 1, keep_dims=True), tl.sum(x * linear, 1, keep_dims=True)
    shared = tl.max(tl.maximum(tl.abs(product), x * FLOOR), 1, keep_dims=True)
    least_linear = tl.min(tl.where(linear != 0, tl.abs(linear), INF), 1, keep_dims=True)
    own = tl.maximum(tl.maximum(x, tl.abs(linear)), least_linear)
    shared = tl.minimum(tl.maximum(own * REACH, shared * LEAST_SHARE), shared)
    violation = tl.where(x > 0, tl.abs(gradient), -gradient)
    ratio = violation / tl.maximum(tl.maximum(tl.abs(linear), tl.abs(pull)), shared)
    ratio = tl.where(~allowed | (violation <= 0), 0.0, tl.where(ratio < INF, ratio, INF))
    objective = 0.5 * curvature - gain
    sound = tl.abs(objective) < INF
    if not SIMPLEX:
        sound &= (gain <= 0) | (curvature > FLAT * tl.sum(x * x, 1, keep_dims=True))
    return objective, tl.where(sound, tl.max(ratio, 1, keep_dims=True), INF)


@triton.jit(do_not_specialize=["count", "repeat", "budget", "max_rounds"])
def solve_kernel(
    A, b, verdicts, scratch, answers, multipliers, objectives, residuals, pivot_counts, matvecs, statuses,
    count, repeat, size, budget, max_rounds, aim, tol,
    EPSILON: tl.constexpr, FLAT: tl.constexpr, SIMPLEX: tl.constexpr, RETRY: tl.constexpr,
    PROBLEMS: tl.constexpr, WIDTH: tl.constexpr, CAPACITY: tl.constexpr,
):  # fmt: skip
    """Works in the dtype of `scratch`. With RETRY, only the problems that an earlier launch left."""
    dtype: tl.constexpr = scratch.dtype.element_ty
    # Work in float32 gets no allowance for rounding x, which could hide its own errors.
    floor: tl.constexpr = DOUBLE_FLOOR if answers.dtype.element_ty == dtype else SINGLE_FLOOR
    slots, lanes = tl.arange(0, PROBLEMS)[:, None], tl.arange(0, WIDTH)[None, :]
    terms = scratch + (tl.program_id(0).to(tl.int64) * PROBLEMS + slots) * CAPACITY * (WIDTH + PADDING)
    first = tl.program_id(0) * PROBLEMS
    while first < count:
        which = (first + slots).to(tl.int64)
        first += tl.num_programs(0) * PROBLEMS
        mine = which < count
        if RETRY:
            mine &= tl.load(statuses + which, mask=mine, other=OPTIMAL) != OPTIMAL
        if any_of(mine):
            matrix, inside = A + which // repeat * size * size, mine & (lanes < size)
            scale = load_scale(matrix, lanes, inside, size, dtype)
            unit = 1 / scale
            values, offset, vertex, verdict = _load_linear(b + which * size, lanes, inside, scale, SIMPLEX)
            of_matrix = tl.load(verdicts + which // repeat, mask=mine, other=OPTIMAL)
            verdict = tl.where(of_matrix != OPTIMAL, of_matrix, verdict)
            allowed = values > -INF
            linear = tl.where(allowed, values * unit, 0.0).to(dtype)
            margin = tl.where(allowed, 4 * EPSILON * tl.abs(linear), INF)
            active = mine & (verdict == OPTIMAL)
            blank = tl.where(verdict == INFEASIBLE, 0.0, float("nan"))
            tl.store(answers + which * size + lanes, blank, mask=inside & ~active)
            x = tl.where((lanes == vertex) & SIMPLEX, scale, 0.0)
            objective, residual = tl.full(mine.shape, float("nan"), dtype), tl.full(mine.shape, INF, dtype)
            multiplier = tl.zeros(mine.shape, dtype)
            pivots, products = tl.zeros(mine.shape, tl.int32), tl.zeros(mine.shape, tl.int32)
            endless, rounds = pivots > 0, 0
            while any_of(active):
                answer = x * unit
                if SIMPLEX:
                    answer /= tl.sum(answer, 1, keep_dims=True)
                answer = answer.to(answers.dtype.element_ty).to(dtype)
                tl.store(answers + which * size + lanes, answer, mask=inside & active)
                x = answer * scale
                if rounds == 0:
                    product = matrix_row(matrix, vertex, lanes, inside & SIMPLEX, size, unit)
                    product *= pick(x, lanes, vertex)
                else:
                    product = _fresh_product(matrix, terms, answer, lanes, inside, active, size) * unit
                basic, v = vertex, tl.zeros(mine.shape, dtype)
                if SIMPLEX:
                    basic, v = eliminate_sum(product - linear, x > 0, lanes, scale)
                gradient = product - linear + v * unit
                products += active.to(tl.int32)
                if rounds > 0:
                    value, error = _measure(
                        x, product, gradient, linear, v * unit, allowed, floor, FLAT, SIMPLEX
                    )
                    objective = tl.where(active, value, objective)
                    residual = tl.where(active, error, residual)
                    multiplier = tl.where(active, v, multiplier)
                    active &= error > tl.where(rounds < 3, aim, tol)
                    active &= (pivots < budget) & (rounds < max_rounds)
                    active &= ~endless | (rounds < 3)
                if any_of(active):
                    if SIMPLEX:
                        open_simplex(matrix, terms, basic, lanes, inside, size, scale, unit, WIDTH)
                    x, pivots, ray = descend(
                        matrix, terms, x, gradient, (lanes == basic) & SIMPLEX, margin, unit, lanes, inside,
                        active, pivots, size, budget, EPSILON, FLAT, SIMPLEX, WIDTH, CAPACITY,
                    )  # fmt: skip
                    endless = tl.where(active, ray, endless)
                rounds += 1
            failure = tl.where(pivots >= budget, PIVOT_LIMIT, tl.where(endless, UNBOUNDED, STALLED))
            verdict = tl.where(verdict != OPTIMAL, verdict, tl.where(residual <= tol, OPTIMAL, failure))
            if SIMPLEX:
                tl.store(multipliers + which, multiplier + offset, mask=mine)
            tl.store(objectives + which, objective - offset, mask=mine)
            tl.store(residuals + which, residual, mask=mine)
            tl.store(statuses + which, verdict, mask=mine)
            tl.store(pivot_counts + which, pivots, mask=mine)
            tl.store(matvecs + which, products, mask=mine)


@triton.jit(do_not_specialize=["count", "repeat"])
def adjoint_kernel(
    A, answers, g, scratch, u, count, repeat, size,
    FLAT: tl.constexpr, SIMPLEX: tl.constexpr,
    PROBLEMS: tl.constexpr, WIDTH: tl.constexpr, CAPACITY: tl.constexpr,
):  # fmt: skip
    """Solve A u + w = g and sum(u) = 0 on each support, by freeing its variables with no regard to signs."""
    slots, lanes = tl.arange(0, PROBLEMS)[:, None], tl.arange(0, WIDTH)[None, :]
    terms = scratch + (tl.program_id(0).to(tl.int64) * PROBLEMS + slots) * CAPACITY * (WIDTH + PADDING)
    first = tl.program_id(0) * PROBLEMS
    while first < count:
        which = (first + slots).to(tl.int64)
        first += tl.num_programs(0) * PROBLEMS
        matrix, inside = A + which // repeat * size * size, (which < count) & (lanes < size)
        scale = load_scale(matrix, lanes, inside, size, tl.float64)
        unit = 1 / scale
        waiting = tl.load(answers + which * size + lanes, mask=inside, other=0.0) > 0
        gradient = -tl.load(g + which * size + lanes, mask=waiting, other=0.0).to(tl.float64) * unit
        x, free, used = tl.zeros(unit.shape, tl.float64), waiting & ~waiting, 0
        tl.debug_barrier()
        if SIMPLEX:
            basic, multiplier = eliminate_sum(gradient, waiting, lanes, scale)
            gradient += multiplier * unit
            open_simplex(matrix, terms, basic, lanes, inside, size, scale, unit, WIDTH)
            free, used = waiting & (lanes == basic), 2
            waiting &= ~free
        while any_of(waiting):
            j = tl.min(tl.where(waiting, lanes, WIDTH), 1, keep_dims=True)
            active = j < WIDTH
            row = matrix_row(matrix, j, lanes, inside & active, size, unit)
            row = tableau_row(row, terms, used, j, lanes, active, SIMPLEX, WIDTH)
            diagonal = pick(row, lanes, j)
            active &= diagonal > FLAT
            weight = tl.where(active, -1 / diagonal, 0.0)
            move = pick(gradient, lanes, j) * weight
            gradient += move * row
            x = tl.where(lanes == j, move, tl.where(free, x - move * row, x))
            append(terms, used, lanes, tl.where(lanes == j, row - 1, row), weight, WIDTH)
            free, waiting = free | (active & (lanes == j)), waiting & (lanes != j)
            used += 1
        tl.store(u + which * size + lanes, x * unit, mask=inside)
