"""A short cut for many problems that share one A and have dense optima.

The kernel pays for each variable that it frees. In the dual problem the multipliers of the bounds are the
variables, so there it pays for each zero instead. The result is only a start: the primal kernel certifies it.
"""

import numpy as np
from numba import njit

from quadroute.qp.kernel.batch import solve_batch
from quadroute.qp.kernel.products import multiply
from quadroute.qp.records import Settings

_SAMPLE, _MIN_COUNT, _MIN_WORK = 3, 24, 400_000
_MIN_SIZE, _MAX_SIZE = 6, 1024
_DENSE_SHARE, _MIN_PIVOT = 0.7, 1e-4


def dual_start(A: np.ndarray, b: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray] | None:
    """Points that are probably optimal and the pivots they took, or None if this way would not pay."""
    count, size = b.shape
    is_large = count >= _MIN_COUNT and _MIN_SIZE <= size <= _MAX_SIZE and count * size**2 >= _MIN_WORK
    if len(A) > 1 or not is_large or settings.max_pivots is not None:
        return None
    # These solves are guesses, so nothing in them needs checking.
    quick = settings._replace(gram=True, single=False, tol=1e-6)
    sample = solve_batch(A, b[:: -(-count // _SAMPLE)].copy(), None, None, None, quick)
    if np.count_nonzero(sample.x > 0) < _DENSE_SHARE * sample.x.size:
        return None
    if (found := _inverse(A[0], settings.simplex)) is None:
        return None
    inverse, centre = found
    _, negated = multiply(-inverse, b, gram=False)
    negated -= centre
    dual = solve_batch(inverse, negated, None, None, None, quick._replace(simplex=False))
    _, x = multiply(inverse, dual.x, gram=False)
    x -= negated
    x *= dual.x == 0
    return x, dual.counts[1]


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


@njit(cache=True, nogil=True, error_model="numpy")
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
