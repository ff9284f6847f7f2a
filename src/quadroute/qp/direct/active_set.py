"""The compiled active-set method, and its short cut for many problems with one A and dense optima.

The kernel pays for each variable that it frees. In the dual problem the multipliers of the bounds are the
variables, so there it pays for each zero instead. The result is only a start: the primal kernel certifies it.
"""

import numpy as np

from quadroute.qp.direct.kernel.batch import solve_batch
from quadroute.qp.direct.normal_equations import NormalEquations, multiply, normal_equations
from quadroute.qp.outcome import Outcome
from quadroute.qp.problem.hessian import Hessian
from quadroute.qp.problem.matrices import DenseMatrix
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.settings import Settings
from quadroute.runtime.kernels import kernel

_SAMPLE, _MIN_COUNT, _MIN_WORK = 3, 24, 400_000
_MIN_SIZE, _MAX_SIZE = 6, 1024
_DENSE_SHARE, _MIN_PIVOT = 0.7, 1e-4


def solve_by_active_set(problem: Problem, max_support: int = 2**31) -> Outcome[np.ndarray]:
    normal = normal_equations(problem)
    if (dual := _dual_start(problem, normal)) is None:
        return solve_batch(problem, normal, max_support)
    outcome = solve_batch(problem._replace(start=dual.x), normal, max_support)
    outcome.pivots[:] += dual.pivots
    return outcome


def _dual_start(problem: Problem, normal: NormalEquations) -> Outcome[np.ndarray] | None:
    """Points that are probably optimal and the pivots they took, or None if this way would not pay."""
    (A, b, _), (count, size) = normal, normal.b.shape
    is_large = count >= _MIN_COUNT and _MIN_SIZE <= size <= _MAX_SIZE and count * size**2 >= _MIN_WORK
    if len(A) > 1 or not is_large or problem.B is not None or problem.settings.max_pivots is not None:
        return None
    sample = guess(A, b[:: -(-count // _SAMPLE)].copy(), simplex=problem.settings.simplex)
    if np.count_nonzero(sample.x > 0) < _DENSE_SHARE * sample.x.size:
        return None
    if (found := _inverse(A[0], problem.settings.simplex)) is None:
        return None
    inverse, centre = found
    negated = multiply(-inverse, b, gram=False).b
    negated -= centre
    dual = guess(inverse, negated, start=_bound_multipliers(problem, normal))
    x = multiply(inverse, dual.x, gram=False).b
    x -= negated
    x *= dual.x == 0
    return dual._replace(x=x)


@np.errstate(all="ignore")
def _bound_multipliers(problem: Problem, normal: NormalEquations) -> np.ndarray | None:
    """The caller's start, as a point of the dual problem."""
    if (start := problem.start) is None:
        return None
    gradient = multiply(normal.A, start, gram=False).b - normal.b
    if problem.settings.simplex:
        gradient -= (start * gradient).sum(1, where=start > 0, keepdims=True)
    return gradient * (start <= 0)


def guess(
    A: np.ndarray, b: np.ndarray, *, simplex: bool = False, start: np.ndarray | None = None, tol: float = 1e-6
) -> Outcome[np.ndarray]:
    """Solve a problem of the solver's own making, whose A needs no test for convexity."""
    hessian = Hessian(DenseMatrix(A), gram=False, ridge=0.0)
    problem = Problem(hessian, b, None, None, start, Settings(simplex, gram=True, tol=tol))
    return solve_batch(problem, NormalEquations(A, b, np.empty(0)))


def _inverse(A: np.ndarray, simplex: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """H and h such that Hb + h is the minimiser without bounds; None if A is ill-conditioned."""
    inverse, centre = A + A.T, np.zeros(len(A))
    if not _invert(inverse):
        return None
    inverse = inverse + inverse.T
    if simplex:
        sums = inverse.sum(0)
        centre = sums / sums.sum()
        inverse -= np.outer(sums, centre)
    return inverse[None], centre


@kernel
def _invert(A: np.ndarray) -> bool:
    """Gauss-Jordan in place. LAPACK would leave its threads spinning on the cores that the kernel needs."""
    diagonal, row = np.empty(len(A)), np.empty(len(A))
    for j in range(len(A)):
        diagonal[j] = A[j, j]
    for j in range(len(A)):
        pivot, A[j, j] = A[j, j], 1.0
        if not pivot > _MIN_PIVOT * abs(diagonal[j]):
            return False
        for k in range(len(A)):
            row[k], A[j, k] = A[j, k] / pivot, 0.0
        for i in range(len(A)):
            factor, A[i, j] = -1.0 if i == j else A[i, j], 0.0
            for k in range(len(A)):
                A[i, k] -= factor * row[k]
    return True
