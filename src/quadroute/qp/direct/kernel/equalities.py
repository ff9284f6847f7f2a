"""Eliminate the equality constraints: each row of B gives one basic variable in terms of the others.

Eliminated row k is kept as term 2k of the tableau, and its basic variable in `w.basics[k]`.
"""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.tableau import pair_up
from quadroute.qp.direct.kernel.vectors import (
    LANES,
    absolute,
    address,
    if_less,
    load,
    minimum,
    put,
    smallest,
    spread,
    store,
    tag,
    tagged,
)
from quadroute.qp.direct.kernel.workspace import Workspace
from quadroute.runtime.kernels import step


@step
def eliminate_sum(w: Workspace) -> float:
    """Eliminate sum(x) = 1 from the gradient, and return its multiplier.

    The basic variable is the positive one of smallest scale, whose column cannot swamp the others.
    """
    best = spread(np.inf)
    for i in range(0, w.width, LANES):
        best = minimum(tagged(if_less(0.0, load(w.x, i), load(w.scale, i), 1e300), i), best)
    basic = w.basics[0] = tag(smallest(best))
    scale = w.scale[basic]
    multiplier = -w.gradient[basic] * scale
    for i in range(0, w.width, LANES):
        unit = load(w.unit, i)
        store(w.terms, i, put(unit * scale, basic - i, 1.0))
        store(w.gradient, i, load(w.gradient, i) + multiplier * unit)
        store(w.other, i, absolute(multiplier * unit))
    return multiplier


@step
def eliminate_rows(w: Workspace, B: np.ndarray, mixing: np.ndarray, dependent: float) -> int:
    """Gauss-Jordan elimination, which drops redundant rows. Returns the rank; mixing @ B is the result."""
    rank = 0
    for source in range(len(B)):
        row = address(w.terms, 2 * rank * w.stride)
        store(row, w.width - LANES, 0.0)
        for i in range(w.size):
            row[i] = B[source, i] * w.unit[i]
            w.other[i] = abs(row[i])
        for column in range(len(B)):
            mixing[rank, column] = column == source
        for k in range(rank):
            _subtract(w, mixing, rank, k, row[w.basics[k]])
        basic = w.basics[rank] = _choose_basic(w, row, dependent)
        if basic < 0:
            continue
        pivot = row[basic]
        for i in range(w.size):
            row[i] /= pivot
        for column in range(len(B)):
            mixing[rank, column] /= pivot
        for k in range(rank):
            _subtract(w, mixing, k, rank, w.terms[2 * k * w.stride + basic])
        rank += 1
    return rank


@step
def _subtract(w: Workspace, mixing: np.ndarray, target: int, source: int, factor: float) -> None:
    """Take a multiple of one row from another, and add the sizes of its terms to `other`."""
    row = address(w.terms, 2 * target * w.stride)
    for i in range(0, w.width, LANES):
        term = factor * load(w.terms, 2 * source * w.stride + i)
        store(row, i, load(row, i) - term)
        store(w.other, i, load(w.other, i) + absolute(term))
    for column in range(mixing.shape[1]):
        mixing[target, column] -= factor * mixing[source, column]


@step
def _choose_basic(w: Workspace, row: Any, dependent: float) -> int:
    """The largest entry that is not rounding error, on the present face if there is one."""
    basic, best = -1, (False, 0.0)
    for i in range(w.size):
        if abs(row[i]) <= dependent * w.other[i]:
            row[i] = 0.0
        elif w.margin[i] < np.inf:
            merit = (w.x[i] > 0 or w.free[i] > 0, abs(row[i]))
            if merit > best:
                basic, best = i, merit
    return basic


@step
def restore_rows(
    w: Workspace, B: np.ndarray, c: np.ndarray, mixing: Any, rank: int, cancelled: float
) -> None:
    """Move the basic variables so that Bx = c holds to rounding."""
    for source in range(len(B)):
        w.factors[source], w.weights[source] = c[source], 0.0
        for i in range(w.size):
            term = B[source, i] * w.x[i] * w.unit[i]
            w.factors[source] -= term
            w.weights[source] += abs(term)
    for k in range(rank):
        value, terms = w.x[w.basics[k]], 0.0
        for source in range(len(B)):
            value += mixing[k, source] * w.factors[source]
            terms += abs(mixing[k, source]) * w.weights[source]
        w.x[w.basics[k]] = value if value > cancelled * terms else 0.0


@step
def reduce_gradient(w: Workspace, B: np.ndarray, mixing: Any, rank: int, v: np.ndarray) -> None:
    """Find the multipliers v, add B'v to the gradient, and leave the sizes of its terms in `other`."""
    for source in range(len(B)):
        v[source] = 0.0
        for k in range(rank):
            v[source] -= mixing[k, source] * w.gradient[w.basics[k]]
    for i in range(w.size):
        w.other[i] = 0.0
        for source in range(len(B)):
            term = v[source] * B[source, i] * w.unit[i]
            w.gradient[i] += term
            w.other[i] += abs(term)


@step
def row_violation(w: Workspace, B: np.ndarray, c: np.ndarray) -> float:
    """The largest error in Bx = c, over the size of its row's terms."""
    worst = 0.0
    for source in range(len(B)):
        error, terms = -c[source], 0.0
        for i in range(w.size):
            error += B[source, i] * w.answer[i]
            terms += abs(B[source, i]) * w.answer[i]
        if error != 0:
            worst = max(worst, abs(error) / max(terms, abs(c[source])))
    return worst


@step
def open_tableau(w: Workspace, rank: int) -> None:
    """Start a tableau in which the basic variables alone are free."""
    for i in range(0, w.width, LANES):
        free = spread(0.0)
        for k in range(rank):
            free = put(free, w.basics[k] - i, 1.0)
            row = address(w.matrix, w.basics[k] * w.stride)
            term = load(row, i) - put(spread(0.0), w.basics[k] - i, 1.0)
            for other in range(rank):
                term = term - 0.5 * row[w.basics[other]] * load(w.terms, 2 * other * w.stride + i)
            store(w.terms, (2 * k + 1) * w.stride + i, term)
        store(w.free, i, free)
    for k in range(rank):
        pair_up(w, 2 * k)
