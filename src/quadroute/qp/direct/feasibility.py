"""Find x >= 0 with Bx = c, or prove that there is none.

The nearest point to c in the cone of B's columns settles both: it is c, or the difference r has B'r <= 0 and
c'r > 0, which is Farkas's proof of infeasibility.
"""

import numpy as np

from quadroute.qp.direct.active_set import guess
from quadroute.qp.direct.normal_equations import multiply
from quadroute.qp.direct.qr import lawson_hanson
from quadroute.qp.problem.problem import Problem
from quadroute.qp.status import INACCURATE, INFEASIBLE, NOT_FINITE, OPTIMAL

_MANY, _KERNEL_SIZE, _MAX_NUMBERS = 16, 512, 2**26
_EXACT = 1e-13


def feasible_points(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """A point and a status for each problem. The start is kept where a small change makes it feasible."""
    _, b, B, c, start, settings = problem
    assert B is not None and c is not None
    allowed = np.ones(problem.shape[:2], bool) if settings.gram else b != -np.inf
    points, status = np.zeros(allowed.shape), np.full(len(c), OPTIMAL, np.int32)
    repeat, left = len(c) // len(B), np.ones(len(c), bool)
    if start is not None and np.isfinite(B.sum() + c.sum()):
        points = _nudge(B, c, np.where(allowed & (start > 0) & (start < np.inf), start, 0.0))
        left = ~_are_feasible(B, c, points, _EXACT)
    size = B.shape[2]
    if left.sum() >= _MANY and size <= _KERNEL_SIZE and 0 < B.size * size <= _MAX_NUMBERS:
        points[left] = _by_kernel(B, c, allowed)[left]
        left = ~_are_feasible(B, c, points, _EXACT)
    points[left] = 0.0
    for p in np.flatnonzero(left):
        rows, columns = B[p // repeat], allowed[p]
        if p % repeat and (c[p] == c[p - 1]).all() and (columns == allowed[p - 1]).all():
            points[p], status[p] = points[p - 1], status[p - 1]
        elif not np.isfinite(rows.sum() + c[p].sum()):
            status[p] = NOT_FINITE
        else:
            points[p, columns], status[p] = _feasible_point(rows[:, columns], c[p], settings.tol)
    return points, status


@np.errstate(all="ignore")
def _by_kernel(B: np.ndarray, c: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Least squares on B'B, which is quick but proves nothing."""
    A, b, _ = multiply(*_balanced(B, c), gram=True)
    return guess(A, np.where(allowed, b, -np.inf), tol=1e-10).x


@np.errstate(all="ignore")
def _nudge(B: np.ndarray, c: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The least relative change to each row of x that meets Bx = c; zeros stay zero."""
    off, (B, c) = np.flatnonzero(~_are_feasible(B, c, x, _EXACT)), _balanced(B, c)
    step = max(1, _MAX_NUMBERS // 64 // max(B[0].size, 1))
    for part in (off[first : first + step] for first in range(0, len(off), step)):
        rows, weights = B[part // (len(c) // len(B))], np.sqrt(x[part])
        errors = c[part, :, None] - rows @ x[part, :, None]
        x[part] += weights * (np.linalg.pinv(rows * weights[:, None], rtol=_EXACT) @ errors)[..., 0]
    return x


def _balanced(B: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same equations, with 1 as the largest entry of each row."""
    sizes = np.maximum(np.abs(B).max(2), 1e-300)
    return B / sizes[:, :, None], c / sizes.repeat(len(c) // len(B), 0)


@np.errstate(all="ignore")
def row_errors(B: np.ndarray, c: np.ndarray, x: np.ndarray) -> np.ndarray:
    """For each problem, the largest error in Bx = c over the size of its row's terms."""
    grouped = x.reshape(len(B), len(x) // len(B), x.shape[1])
    values, terms = (np.einsum("kpn,kmn->kpm", grouped, rows).reshape(c.shape) for rows in (B, np.abs(B)))
    return (np.abs(values - c) / np.maximum(terms, np.abs(c)).clip(min=1e-300)).max(1, initial=0.0)


def _are_feasible(B: np.ndarray, c: np.ndarray, x: np.ndarray, tol: float) -> np.ndarray:
    return (x >= 0).all(1) & (row_errors(B, c, x) <= tol)


def _feasible_point(B: np.ndarray, c: np.ndarray, tol: float) -> tuple[np.ndarray, int]:
    rows = np.abs(B).max(1, initial=0.0)
    if c[rows == 0].any():
        return np.zeros(B.shape[1]), INFEASIBLE
    B, c = B[rows > 0] / rows[rows > 0, None], c[rows > 0] / rows[rows > 0]
    if not c.any():
        return np.zeros(B.shape[1]), OPTIMAL
    lengths = np.linalg.norm(B, axis=0)
    lengths[lengths == 0] = 1.0
    B, size = B / lengths, np.linalg.norm(c)
    x, gap = _nearest_in_cone(B, c / size)
    # Rounding can leave c just outside the cone, and x with specks that break a row whose terms are zero.
    points = np.stack([x, x * (x > tol * x.max())])
    fits = _are_feasible(B[None], np.stack([c, c]) / size, points, tol)
    fits[0] |= np.linalg.norm(gap) <= 1e-14 * (1 + x.sum())
    if fits.any():
        return points[fits.argmax()] * size / lengths, OPTIMAL
    proven = (gap @ B).max() <= 1e-11 * np.linalg.norm(gap) and gap @ c > 0
    return np.zeros_like(x), INFEASIBLE if proven else INACCURATE


def _nearest_in_cone(B: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """On B itself, because B'B may be far too large. Returns x and c - Bx."""
    x = lawson_hanson(B, c)
    columns, gap = B[:, x > 0], c - B @ x
    # Projecting once more makes the gap orthogonal to the support relative to its own small size.
    return x, gap - columns @ np.linalg.lstsq(columns, gap)[0]
