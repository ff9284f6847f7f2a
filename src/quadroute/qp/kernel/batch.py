"""Solve a batch of dense problems, one after another on each thread."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from quadroute.qp.kernel.certifying import measure, refresh_gradient, settle
from quadroute.qp.kernel.compiling import FLAG, GROUP, REAL, STACK, TABLE, WHOLE, compile_kernel
from quadroute.qp.kernel.equalities import (
    eliminate_rows,
    eliminate_sum,
    open_tableau,
    reduce_gradient,
    restore_rows,
    row_violation,
)
from quadroute.qp.kernel.loading import load_linear, load_matrix, load_start
from quadroute.qp.kernel.tableau import descend
from quadroute.qp.kernel.vectors import address, step
from quadroute.qp.kernel.workspace import Workspace, allocate, carve
from quadroute.qp.precision import (
    DOUBLE_CANCELLED,
    DOUBLE_DEPENDENT,
    DOUBLE_SLACK,
    SINGLE_CANCELLED,
    SINGLE_DEPENDENT,
    SINGLE_SLACK,
)
from quadroute.qp.records import Outcome, Settings
from quadroute.qp.status import INACCURATE, INFEASIBLE, OPTIMAL
from quadroute.runtime.threads import parallel_for

# Each round builds a new tableau at the last point, from a fresh gradient: a step of iterative refinement.
_ROUNDS = 6
_DOUBLE_AIM, _SINGLE_AIM = 1e-12, 1e-6
_NO_START = np.empty((1, 0))


@step
def _solve_one(w: Workspace, rows: Any, basics: Any, v: Any, warm: bool, options: Any) -> tuple[Any, ...]:
    """Returns the objective, the residual, and the counts of pivots and products."""
    simplex, single, tol, budget = options
    aim = min(tol, _SINGLE_AIM if single else _DOUBLE_AIM)
    dependent = SINGLE_DEPENDENT if single else DOUBLE_DEPENDENT
    pivots, rank, rounds = 0, int(simplex), 0
    while True:
        if rows is not None:
            B, c, mixing = rows
            rank = eliminate_rows(w, B, basics, mixing, dependent)
            restore_rows(w, B, c, basics, mixing, rank, SINGLE_CANCELLED if single else DOUBLE_CANCELLED)
        size = settle(w, simplex, single)
        is_full = 2 * refresh_gradient(w) > w.capacity
        if rows is not None:
            reduce_gradient(w, B, basics, mixing, rank, v)
        elif simplex:
            v[0] = eliminate_sum(w, basics)
        if rounds or warm:
            # A start gets no allowance for float32's rounding, which could hide how far off it is.
            objective, residual = measure(w, size, simplex, single and rounds > 0)
            if rows is not None:
                residual = max(residual, row_violation(w, B, c))
            if residual <= (aim if rounds < 3 else tol) or rounds == _ROUNDS or pivots >= budget or is_full:
                return objective, residual, pivots, rounds + 1
        open_tableau(w, basics, rank)
        pivots += descend(w, rank, size, budget - pivots, 0.0 if rows is None else dependent)
        rounds += 1


def _solve_range(
    first: int, last: int, inputs: Any, equalities: Any, outputs: Any, memory: Any, options: Any
) -> None:
    A, b, start = inputs
    x, multipliers, objectives, residuals, counts = outputs
    simplex, single, gram, slack, tol, budget, capacity, max_growth = options
    size, repeat = b.shape[1], len(b) // len(A)
    w = carve(memory[0], memory[1], size, capacity)
    basics = address(memory[2], 0)
    matrix_ends, matrix_status = first, OPTIMAL
    for p in range(first, last):
        if p >= matrix_ends:
            matrix_ends = (p // repeat + 1) * repeat
            matrix_status = load_matrix(w, address(A, p // repeat * size * size), slack)
        status, vertex, offset = load_linear(w, address(b, p * size), simplex, not gram)
        status = matrix_status or status
        objective, residual, pivots, products = np.nan, np.inf, 0, 0
        v = address(multipliers, p * multipliers.shape[1])
        if status == OPTIMAL:
            known, w.growth[0] = start.shape[1], 0.0
            load_start(w, address(start, p * known), known, vertex, simplex)
            chosen = (simplex, single, tol, budget)
            if equalities is None:
                objective, residual, pivots, products = _solve_one(w, None, basics, v, known > 0, chosen)
            else:
                B, c, mixing = equalities
                rows = (B[p // (len(b) // len(B))], c[p], mixing)
                objective, residual, pivots, products = _solve_one(w, rows, basics, v, True, chosen)
            status = OPTIMAL if residual <= tol and w.growth[0] <= max_growth else INACCURATE
            if simplex:
                v[0] += offset
            answer = address(x, p * size)
            for i in range(size):
                answer[i] = w.answer[i]
        else:
            for i in range(size):
                x[p, i] = 0.0 if status == INFEASIBLE else np.nan
        objectives[p], residuals[p] = objective - offset, residual
        counts[0, p], counts[1, p], counts[2, p] = status, pivots, products


@cache
def _compiled(general: bool) -> Callable[..., None]:
    return compile_kernel(
        _solve_range,
        WHOLE,
        WHOLE,
        GROUP((STACK, TABLE, TABLE)),
        GROUP((STACK, TABLE, REAL[:, ::1])) if general else types.none,
        GROUP((REAL[:, ::1], REAL[:, ::1], REAL[::1], REAL[::1], types.int32[:, ::1])),
        GROUP((REAL[::1], WHOLE[::1], WHOLE[::1])),
        GROUP((FLAG, FLAG, FLAG, REAL, REAL, WHOLE, WHOLE, REAL)),
    )


def solve_batch(
    A: np.ndarray,
    b: np.ndarray,
    B: np.ndarray | None,
    c: np.ndarray | None,
    start: np.ndarray | None,
    settings: Settings,
    max_support: int = 2**31,
    max_growth: float = np.inf,
) -> Outcome:
    """Inputs are contiguous float64. With B, `start` must be feasible. Hard problems come back INACCURATE.

    So does one whose support passes `max_support`, or that needed a pivot under 1 / `max_growth`.
    """
    count, size = b.shape
    rows = int(settings.simplex) if B is None else B.shape[1]
    outcome = Outcome.empty(count, size, rows)
    capacity = 2 * (min(size, max_support) + rows) + 16
    slack = 0.0 if settings.gram else SINGLE_SLACK if settings.single else DOUBLE_SLACK
    budget = min(settings.pivot_limit(size), 20 * size + 100)
    options = (
        settings.simplex,
        settings.single,
        settings.gram,
        slack,
        settings.tol,
        budget,
        capacity,
        max_growth,
    )
    inputs = (A, b, _NO_START if start is None else start)
    kernel = _compiled(B is not None)

    def run(first: int, last: int) -> None:
        equalities = None if B is None else (B, c, np.empty((rows, rows)))
        memory = (*allocate(size, capacity), np.empty(rows, np.int64))
        kernel(first, last, inputs, equalities, tuple(outcome), memory, options)

    if count:
        parallel_for(run, count, grain=1 + 40_000 // (size * size + 16))
    return outcome
