"""Run `groups.solve_groups` on a batch whose B says which group each variable is in, and certify it."""

from typing import Any

import numpy as np

from quadroute.qp.direct.groups import solve_groups
from quadroute.qp.direct.kernel.certifying import lengths, measure, misfit_against, refresh_gradient
from quadroute.qp.direct.kernel.loading import least_linear, load_linear, load_matrix, load_start
from quadroute.qp.direct.kernel.vectors import address
from quadroute.qp.direct.kernel.workspace import Workspace, allocate, carve
from quadroute.qp.direct.normal_equations import normal_equations
from quadroute.qp.outcome import Outcome, empty_outcome
from quadroute.qp.precision import EPSILON
from quadroute.qp.problem.problem import Problem
from quadroute.qp.status import DOUBTFUL, OPTIMAL, STALLED
from quadroute.runtime.kernels import kernel, step
from quadroute.runtime.threads import parallel_for

# The proof of a misfit is first-order in rounding, so it is asked for these ten digits and no more.
_MISFIT_SHARE = 1e-10


@step
def _read_groups(B: np.ndarray, totals: np.ndarray, group: np.ndarray) -> bool:
    """Fill in each variable's group. False if a group is empty or its total is impossible."""
    for row in range(len(B)):
        members = 0
        for i in range(len(group)):
            group[i] = row if B[row, i] else group[i]
            members += B[row, i] != 0
        if not (members and 0 <= totals[row] < np.inf):
            return False
    return True


@step
def _measure(w: Workspace, x: np.ndarray, group: np.ndarray, v: np.ndarray) -> tuple[float, float, float]:
    """The objective, the residual, and the most that the objective could fall. Fills in the multipliers."""
    load_start(w, address(x, 0), len(x), 0, False)
    refresh_gradient(w)
    v[:], size, gap = -np.inf, 0.0, 0.0
    for i in range(len(x)):
        v[group[i]] = max(v[group[i]], -w.gradient[i] * w.scale[i])
    for i in range(len(x)):
        w.gradient[i] += v[group[i]] * w.unit[i]
        w.other[i] = abs(v[group[i]]) * w.unit[i]
        size, gap = max(size, w.x[i]), gap + w.x[i] * w.gradient[i]
    objective, residual = measure(w, size, least_linear(w), True)
    return objective, residual, gap


@kernel
def _solve_range(first: int, last: int, inputs: Any, outcome: Any, memory: Any, options: Any) -> None:
    A, b, squares, Z, y, B, c = inputs
    x, multipliers, objectives, residuals, misfits, pivots, products, statuses, _ = outcome
    slack, tol, ridge, rounding = options
    count, size = b.shape
    w, group = carve(memory, size, 0), np.empty(size, np.int64)
    loaded, matrix_status = -1, OPTIMAL
    for p in range(first, last):
        k = p // (count // len(A))
        if k != loaded:
            loaded, matrix_status = k, load_matrix(w, address(A, k * size * size), slack)
        statuses[p], misfits[p] = STALLED, np.nan
        if matrix_status != OPTIMAL or load_linear(w, address(b, p * size), False, False)[0] != OPTIMAL:
            continue
        if not _read_groups(B[p // (count // len(B))], c[p], group):
            continue
        # Whether or not this converges, x is feasible, and the certificate decides.
        pivots[p], products[p] = max(0, solve_groups(A[k], b[p], group, c[p], x[p])), 1
        objectives[p], residuals[p], gap = _measure(w, x[p], group, multipliers[p])
        statuses[p] = OPTIMAL if residuals[p] <= tol else STALLED
        if len(squares) and statuses[p] == OPTIMAL:
            misfits[p], (length, penalty) = misfit_against(w, Z[k], y[p]), lengths(w, ridge)
            fit, allowed = np.sqrt(misfits[p] ** 2 + penalty), rounding * (np.sqrt(squares[p]) + length)
            is_near = gap + EPSILON * length**2 <= fit * (allowed + _MISFIT_SHARE * fit)
            statuses[p] = OPTIMAL if is_near or fit <= allowed else DOUBTFUL


def has_groups(B: np.ndarray) -> bool:
    """Whether each column is a single one among zeros."""
    return np.count_nonzero(B != 0) == len(B) * B.shape[2] and bool((B.sum(1) == 1).all())


def solve_by_groups(problem: Problem) -> Outcome[np.ndarray]:
    """Whatever is amiss with a problem's input, it is STALLED, for the next method to name."""
    (count, size, rows), settings = problem.shape, problem.settings
    outcome = empty_outcome(count, size, rows)
    Z = problem.hessian.matrix.entries()
    inputs = (*normal_equations(problem), Z, problem.vector, problem.B, problem.c)
    options = (0.0 if settings.gram else settings.slack, settings.tol, settings.ridge, problem.rounding)

    def run(first: int, last: int) -> None:
        _solve_range(first, last, inputs, tuple(outcome), allocate(size, 0), options)

    parallel_for(run, count, grain=1 + 20_000 // (size * size + 200))
    return outcome
