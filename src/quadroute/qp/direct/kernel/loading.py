"""Check one problem's inputs and bring them, scaled, into the workspace."""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.vectors import (
    LANES,
    absolute,
    address,
    if_less,
    load,
    maximum,
    minimum,
    root,
    smallest,
    spread,
    store,
    tag,
    tagged,
    total,
)
from quadroute.qp.direct.kernel.workspace import Workspace, combine
from quadroute.qp.precision import ASYMMETRY, EPSILON, LARGE_OFFSET
from quadroute.qp.status import INFEASIBLE, NOT_CONVEX, NOT_FINITE, NOT_SYMMETRIC, OPTIMAL
from quadroute.runtime.kernels import step

_HUGE = 1e300


@step
def load_matrix(w: Workspace, A: Any, slack: float) -> int:
    """Scale A to a unit diagonal and check it. A slack of 0 says that A is known to be semidefinite."""
    _load_scale(w, A)
    skew, poison = 0.0, 0.0
    for i in range(w.size):
        row = address(w.matrix, i * w.stride)
        store(row, w.width - LANES, 0.0)
        for j in range(i + 1):
            units = w.unit[i] * w.unit[j]
            lower, upper = A[i * w.size + j] * units, A[j * w.size + i] * units
            row[j] = w.matrix[j * w.stride + i] = 0.5 * (lower + upper)
            skew = max(skew, abs(lower - upper))
            poison += lower - upper
    if not np.isfinite(poison):
        return NOT_FINITE
    if skew > ASYMMETRY:
        return NOT_SYMMETRIC
    return OPTIMAL if slack == 0 or _is_convex(w, slack * w.size) else NOT_CONVEX


@step
def _load_scale(w: Workspace, A: Any) -> None:
    """A variable with a zero diagonal borrows the smallest scale of the others."""
    least = np.inf
    for i in range(w.size):
        entry = w.scale[i] = abs(A[i * w.size + i])
        least = entry if 0 < entry < least else least
    least = least if least < np.inf else 1.0
    for i in range(0, w.width, LANES):
        scale = root(maximum(load(w.scale, i), least))
        store(w.scale, i, scale)
        store(w.unit, i, 1.0 / scale)


@step
def _is_convex(w: Workspace, slack: float) -> bool:
    """Whether the matrix, with `slack` added to its diagonal, has a Cholesky factor."""
    for j in range(w.size):
        first = j - j % LANES
        for p in range(j):
            w.factors[p] = w.weights[p] * w.terms[p * w.stride + j]
        row, base = address(w.terms, j * w.stride + first), address(w.matrix, j * w.stride + first)
        combine(row, base, address(w.terms, first), w.offsets, w.factors, j, w.width - first)
        pivot = row[j - first] + slack
        if not pivot > 0:
            return False
        w.weights[j], w.offsets[j] = -1.0 / pivot, j * w.stride
    return True


@step
def load_linear(w: Workspace, b: Any, simplex: bool, masks: bool) -> tuple[int, int, float]:
    """Scale b. Returns a status, the simplex's best vertex, and the constant taken out of b."""
    store(w.row, w.width - LANES, -np.inf)
    bad = False
    for i in range(w.size):
        w.row[i] = b[i]
        bad |= (not b[i] < np.inf) | ((b[i] == -np.inf) & (not masks))
    if bad:
        return NOT_FINITE, 0, 0.0
    vertex, offset = 0, 0.0
    if simplex:
        vertex = _best_vertex(w)
        if vertex >= w.size or b[vertex] == -np.inf:
            return INFEASIBLE, 0, 0.0
        if abs(b[vertex]) > LARGE_OFFSET * w.scale[vertex] ** 2:
            offset = b[vertex]
    for i in range(0, w.width, LANES):
        linear = maximum((load(w.row, i) - offset) * load(w.unit, i), -np.inf)
        store(w.margin, i, absolute(linear) * (4 * EPSILON))
        store(w.linear, i, if_less(-np.inf, linear, linear, 0.0))
    return OPTIMAL, vertex, offset


@step
def least_linear(w: Workspace) -> float:
    """The smallest entry of b, but for zeros."""
    least = spread(np.inf)
    for i in range(0, w.width, LANES):
        linear = absolute(load(w.linear, i))
        least = minimum(if_less(0.0, linear, linear, np.inf), least)
    return smallest(least)


@step
def _best_vertex(w: Workspace) -> int:
    best = spread(np.inf)
    for i in range(0, w.width, LANES):
        scale, b = load(w.scale, i), load(w.row, i)
        value = if_less(-np.inf, b, minimum(0.5 * scale * scale - b, _HUGE), 2 * _HUGE)
        best = minimum(tagged(value, i), best)
    return tag(smallest(best))


@step
def load_start(w: Workspace, start: Any, known: int, vertex: int, simplex: bool) -> None:
    """Begin at the `known` entries of `start` if any is usable, or else at the best vertex or at zero."""
    for i in range(0, w.width, LANES):
        store(w.answer, i, 0.0)
    for i in range(known):
        w.answer[i] = start[i] if 0 < start[i] < np.inf and w.margin[i] < np.inf else 0.0
    mass = spread(0.0)
    for i in range(0, w.width, LANES):
        mass = mass + load(w.answer, i)
        store(w.x, i, load(w.answer, i) * load(w.scale, i))
        store(w.free, i, 0.0)
    if simplex and not total(mass) > 0:
        w.x[vertex] = w.scale[vertex]
