"""Find x >= 0 with Bx = c, or prove that there is none.

The nearest point to c in the cone of B's columns settles both: it is c, or the difference r has B'r <= 0 and
c'r > 0, which is Farkas's proof of infeasibility.
"""

import numpy as np

from quadroute.qp.kernel.batch import solve_batch
from quadroute.qp.kernel.products import multiply
from quadroute.qp.records import Settings
from quadroute.qp.status import INACCURATE, INFEASIBLE, NOT_FINITE, OPTIMAL

_MANY, _KERNEL_SIZE = 16, 512


def feasible_points(
    B: np.ndarray, c: np.ndarray, allowed: np.ndarray, start: np.ndarray | None, tol: float
) -> tuple[np.ndarray, np.ndarray]:
    """A point and a status for each problem. `start` is kept where a small change makes it feasible."""
    points, status = np.zeros(allowed.shape), np.full(len(c), OPTIMAL, np.int32)
    repeat, left = len(c) // len(B), np.ones(len(c), bool)
    if (
        start is None
        and len(c) >= _MANY
        and B.size
        and B.shape[2] <= _KERNEL_SIZE
        and B.size * B.shape[2] <= 2**26
    ):
        points, left = _by_kernel(B, c, allowed)
        points[left] = 0.0
    for p in np.flatnonzero(left):
        rows, columns = B[p // repeat], allowed[p]
        if start is None and p % repeat and (c[p] == c[p - 1]).all() and (columns == allowed[p - 1]).all():
            points[p], status[p] = points[p - 1], status[p - 1]
        elif not np.isfinite(rows.sum() + c[p].sum()):
            status[p] = NOT_FINITE
        else:
            guess = None if start is None else start[p, columns]
            points[p, columns], status[p] = _feasible_point(rows[:, columns], c[p], guess, tol)
    return points, status


def _by_kernel(B: np.ndarray, c: np.ndarray, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Least squares on B'B, which is quick but proves nothing. Returns points, and which of them miss."""
    with np.errstate(all="ignore"):
        rows = np.maximum(np.abs(B).max(2, keepdims=True), 1e-300)
        B, c = B / rows, c.reshape(len(B), -1, B.shape[1]) / rows.mT
        A, b = multiply(B, c.reshape(len(allowed), -1), gram=True)
        x = solve_batch(A, np.where(allowed, b, -np.inf), None, None, None, Settings()).x
        grouped = x.reshape(len(B), -1, B.shape[2])
        errors, terms = (
            np.einsum("kpn,kmn->kpm", grouped, B) - c,
            np.einsum("kpn,kmn->kpm", grouped, np.abs(B)),
        )
    return x, ~(np.abs(errors) <= 1e-13 * terms).all(2).ravel()


def _feasible_point(
    B: np.ndarray, c: np.ndarray, start: np.ndarray | None, tol: float
) -> tuple[np.ndarray, int]:
    rows = np.abs(B).max(1, initial=0.0)
    if c[rows == 0].any():
        return np.zeros(B.shape[1]), INFEASIBLE
    B, c = B[rows > 0] / rows[rows > 0, None], c[rows > 0] / rows[rows > 0]
    if start is not None:
        x = _nudge(B, c, np.where((start > 0) & (start < np.inf), start, 0.0))
        if _is_feasible(B, c, x, 1e-13):
            return x, OPTIMAL
    if not c.any():
        return np.zeros(B.shape[1]), OPTIMAL
    lengths = np.linalg.norm(B, axis=0)
    lengths[lengths == 0] = 1.0
    B, size = B / lengths, np.linalg.norm(c)
    x, gap = _nearest_in_cone(B, c / size)
    if np.linalg.norm(gap) <= 1e-14 * (1 + x.sum()) or _is_feasible(B, c / size, x, tol):
        return x * size / lengths, OPTIMAL
    # Rounding can leave c just outside the cone, and x with specks that break a row whose terms are zero.
    if _is_feasible(B, c / size, cleaned := x * (x > tol * x.max()), tol):
        return cleaned * size / lengths, OPTIMAL
    proven = (gap @ B).max() <= 1e-11 * np.linalg.norm(gap) and gap @ c > 0
    return np.zeros_like(x), INFEASIBLE if proven else INACCURATE


def _is_feasible(B: np.ndarray, c: np.ndarray, x: np.ndarray, tol: float) -> bool:
    return bool((x >= 0).all() and (np.abs(B @ x - c) <= tol * np.maximum(np.abs(B) @ x, np.abs(c))).all())


def _nudge(B: np.ndarray, c: np.ndarray, x: np.ndarray) -> np.ndarray:
    """The least relative change to x that meets Bx = c; zeros stay zero."""
    weights = np.sqrt(x)
    return x + weights * np.linalg.lstsq(B * weights, c - B @ x)[0]


def _nearest_in_cone(B: np.ndarray, c: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lawson and Hanson's method, on B itself because B'B may be far too large. Returns x and c - Bx."""
    x, gap = np.zeros(B.shape[1]), c
    for _ in range(30 * len(c) + 30):
        gains = np.where(x > 0, 0.0, gap @ B)
        length = np.linalg.norm(gap)
        if length <= 1e-15 or gains.max() <= 1e-13 * length:
            break
        support = np.append(np.flatnonzero(x), gains.argmax())
        while True:
            columns = B[:, support]
            target = np.linalg.lstsq(columns, c)[0]
            falling = np.flatnonzero(target < 0)
            if not len(falling):
                break
            steps = x[support[falling]] / (x[support[falling]] - target[falling])
            x[support] += steps.min() * (target - x[support])
            x[support[falling[steps.argmin()]]] = 0.0
            support = np.delete(support, falling[steps.argmin()])
        x[support] = target
        # Projecting once more makes the gap orthogonal to the support relative to its own small size.
        gap = c - columns @ target
        gap = gap - columns @ np.linalg.lstsq(columns, gap)[0]
    return x, gap
