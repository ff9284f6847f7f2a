"""Solve a batch of dense problems, one after another on each thread."""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.certifying import (
    is_sure,
    lengths,
    measure,
    misfit_against,
    refresh_gradient,
    settle,
)
from quadroute.qp.direct.kernel.equalities import (
    eliminate_rows,
    eliminate_sum,
    open_tableau,
    reduce_gradient,
    restore_rows,
    row_violation,
)
from quadroute.qp.direct.kernel.loading import least_linear, load_linear, load_matrix, load_start
from quadroute.qp.direct.kernel.tableau import descend
from quadroute.qp.direct.kernel.vectors import address
from quadroute.qp.direct.kernel.workspace import Workspace, allocate, carve
from quadroute.qp.direct.normal_equations import NormalEquations
from quadroute.qp.outcome import Outcome, empty_outcome
from quadroute.qp.precision import KNOWN_MISFIT
from quadroute.qp.problem.matrices import DenseMatrix
from quadroute.qp.problem.problem import Problem
from quadroute.qp.status import DOUBTFUL, INFEASIBLE, OPTIMAL, STALLED
from quadroute.runtime.kernels import kernel, step
from quadroute.runtime.threads import parallel_for, thread_count

# Each round builds a new tableau at the last point, from a fresh gradient: a step of iterative refinement.
_ROUNDS, _AIM = 6, 1e-12
_NO_START, _NO_MATRIX = np.empty((1, 0)), np.empty((0, 0, 0))


@step
def _solve_one(w: Workspace, rows: Any, v: Any, warm: bool, options: Any) -> tuple[float, float, int, int]:
    """Returns the objective, the residual, and the counts of pivots and products."""
    simplex, tol, budget, dependent, cancelled = options
    pivots, rank, rounds, least = 0, int(simplex), 0, least_linear(w)
    while True:
        if rows is not None:
            B, c, mixing = rows
            rank = eliminate_rows(w, B, mixing, dependent)
            restore_rows(w, B, c, mixing, rank, cancelled)
        size = settle(w, simplex)
        is_full = 2 * refresh_gradient(w) > w.capacity
        if rows is not None:
            reduce_gradient(w, B, mixing, rank, v)
        elif simplex:
            v[0] = eliminate_sum(w)
        if rounds or warm:
            objective, residual = measure(w, size, least, simplex)
            if rows is not None:
                residual = max(residual, row_violation(w, B, c))
            aim = min(tol, _AIM) if rounds < 3 else tol
            if residual <= aim or rounds == _ROUNDS or pivots >= budget or is_full:
                # A start that needed no pivot has shown nothing of its face's curvature.
                w.growth[0] = w.growth[0] if rounds else 1e8
                return objective, residual, pivots, rounds + 1
        open_tableau(w, rank)
        pivots += descend(w, rank, size, least, budget - pivots, 0.0 if rows is None else dependent)
        rounds += 1


@kernel
def _solve_range(
    first: int, last: int, inputs: Any, equalities: Any, outcome: Any, memory: Any, checks: Any, options: Any
) -> None:
    A, b, squares, start, Z, y = inputs
    x, multipliers, objectives, residuals, misfits, pivots, products, statuses, _ = outcome
    slack, ridge, rounding, capacity = checks
    simplex, tol, gram = options[0], options[1], len(squares) > 0
    size, repeat, known = b.shape[1], len(b) // len(A), start.shape[1]
    w = carve(memory, size, capacity)
    matrix_ends, matrix_status = first, OPTIMAL
    for p in range(first, last):
        if p >= matrix_ends:
            matrix_ends = (p // repeat + 1) * repeat
            matrix_status = load_matrix(w, address(A, p // repeat * size * size), slack)
        status, vertex, offset = load_linear(w, address(b, p * size), simplex, not gram)
        statuses[p], misfits[p] = matrix_status or status, np.nan
        if statuses[p] != OPTIMAL:
            x[p] = 0.0 if statuses[p] == INFEASIBLE else np.nan
            objectives[p], residuals[p] = np.nan, np.inf
            continue
        v, w.growth[0] = address(multipliers, p * multipliers.shape[1]), 1.0
        load_start(w, address(start, p * known), known, vertex, simplex)
        if equalities is None:
            objective, residuals[p], pivots[p], products[p] = _solve_one(w, None, v, known > 0, options)
        else:
            B, c, mixing = equalities
            rows = (B[p // (len(b) // len(B))], c[p], mixing)
            objective, residuals[p], pivots[p], products[p] = _solve_one(w, rows, v, True, options)
        objectives[p] = objective - offset
        if not residuals[p] <= tol:
            statuses[p] = STALLED
        elif gram:
            length, penalty = lengths(w, ridge)
            terms, fit = np.sqrt(squares[p]) + length, np.sqrt(squares[p] + 2 * objectives[p])
            misfit = np.sqrt(fit * fit - penalty) if ridge else fit
            if not misfit >= KNOWN_MISFIT * terms:
                misfit = misfit_against(w, Z[p // repeat], y[p]) if len(Z) else np.nan
            is_exact = misfit * misfit + penalty <= (rounding * terms) ** 2
            statuses[p] = OPTIMAL if is_exact or is_sure(w, fit, terms, rounding) else DOUBTFUL
            misfits[p] = misfit
        if simplex:
            v[0] += offset
        answer = address(x, p * size)
        for i in range(size):
            answer[i] = w.answer[i]


def solve_batch(problem: Problem, normal: NormalEquations, max_support: int = 2**31) -> Outcome[np.ndarray]:
    """With B, the start must be feasible. A hard problem, or too large a support, is STALLED."""
    (count, size, rows), settings, B = problem.shape, problem.settings, problem.B
    outcome, precision = empty_outcome(count, size, rows), settings.precision
    if len(normal.squares):
        # Z'y is ours, and each row is read before its x is written. Fresh memory costs a fault a page.
        outcome = outcome._replace(x=normal.b)
    capacity = 2 * (min(size, max_support) + rows) + 16
    budget = min(settings.pivot_limit(size), 20 * size + 100)
    checks = (0.0 if settings.gram else settings.slack, settings.ridge, problem.rounding, capacity)
    options = (settings.simplex, settings.tol, budget, precision.dependent, precision.cancelled)
    matrix = problem.hessian.matrix
    Z = matrix.entries() if isinstance(matrix, DenseMatrix) else _NO_MATRIX
    inputs = (*normal, _NO_START if problem.start is None else problem.start, Z, problem.vector)

    def run(first: int, last: int) -> None:
        equalities = None if B is None else (B, problem.c, np.empty((rows, rows)))
        memory = allocate(size, capacity)
        _solve_range(first, last, inputs, equalities, tuple(outcome), memory, checks, options)

    # Each chunk loads its matrix anew, which costs as much as about `size` / 4 easy problems.
    grain = max(1 + 40_000 // (size * size + 16), min(2 * size, count // len(normal.A) // thread_count()))
    parallel_for(run, count, grain=grain)
    return outcome
