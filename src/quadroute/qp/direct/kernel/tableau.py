"""The primal active-set method, on a symmetric tableau T that is never stored.

Row j of T says how everything responds as bound variable j rises: the free variables fall by their entries,
and the other gradients rise by theirs. Freeing or binding a variable changes T by one rank-one term, so
T = A - 2 diag(free) + the terms so far. A row then costs one pass over those terms, with no triangular solve.
"""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.rows import best_price, form_row, matrix_row, next_row
from quadroute.qp.direct.kernel.vectors import (
    LANES,
    address,
    if_less,
    load,
    maximum,
    minimum,
    put,
    smallest,
    spread,
    store,
    tag,
)
from quadroute.qp.direct.kernel.workspace import Workspace
from quadroute.qp.precision import EPSILON, FLAT
from quadroute.runtime.kernels import step

# Gradients under x's rounding are ignored, unless x is over this many times b's smallest entry.
_SPREAD = 1e6


@step
def descend(w: Workspace, rank: int, size: float, least: float, budget: int, noise: float) -> int:
    """Pivot until no gradient is negative, or the budget or the memory runs out. Returns the pivots made.

    On entry the `rank` basic variables are free and their terms are in place. `size` is the largest entry
    of x, and `least` the smallest of b but for zeros. Entries of T under `noise` count as zeros that the
    elimination of B failed to make exact.
    """
    count, spare, pivots, ready = 2 * rank, 0, 0, 0
    j = blocker = -1
    while True:
        price = best_price(w)
        is_full = count + 2 > w.capacity or 2 * spare > w.capacity
        if price >= -4 * EPSILON * min(size, _SPREAD * least) or pivots >= budget or is_full:
            return pivots
        if blocker >= 0 and tag(price) == j:
            # j goes on from where it was blocked, so its row lacks only the last term.
            form_row(w, w.row, j, w.row, count - 1, count)
        else:
            j, ready = next_row(w, price, count, ready)
        slope, curvature, before = w.gradient[j], w.row[j], w.x[j]
        flat = not curvature > FLAT
        if flat and abs(slope) <= 1e4 * (EPSILON * size + w.margin[j]):
            # j depends on the free variables and its slope is rounding. To follow it would make x huge.
            slope = w.gradient[j] = 0.0
        move = max((np.inf if slope < 0 else -np.inf) if flat else -slope / curvature, -before)
        move, blocker = _ratio_test(w, move, noise)
        if move == np.inf:
            return pivots
        _advance(w, j, move)
        size = max(size, before + move)
        pivots += before == 0
        if blocker >= 0:
            pivots += 1
            count, spare = _bind(w, blocker, j, count, spare, noise)
        elif before + move > 0:
            _pivot(w, w.row, j, count, 1.0)
            w.growth[0] = max(w.growth[0], -w.weights[count])
            count, spare = count + 1, spare + 1
        else:
            pivots += before > 0


@step
def _ratio_test(w: Workspace, move: float, noise: float) -> tuple[float, int]:
    """Shorten `move` to where the first free variable reaches zero, and name it (or -1)."""
    lowest = spread(0.0)
    for i in range(0, w.width, LANES):
        lowest = minimum(_after(w, i, move), lowest)
    if smallest(lowest) == 0:
        return move, -1
    sign, length, blocker = np.sign(move), abs(move), -1
    for first in range(0, w.width, LANES):
        if smallest(_after(w, first, move)) < 0:
            for i in range(first, first + LANES):
                rate = sign * w.row[i] * w.free[i]
                if rate > noise and w.x[i] < length * rate:
                    length, blocker = w.x[i] / rate, i
    return sign * length, blocker


@step
def _after(w: Workspace, i: int, move: float) -> Any:
    """How far below zero `move` would take each free variable of one vector."""
    return minimum(if_less(0.0, load(w.free, i), load(w.x, i) - move * load(w.row, i), 0.0), 0.0)


@step
def _advance(w: Workspace, j: int, move: float) -> None:
    after = w.x[j] + move
    for i in range(0, w.width, LANES):
        change = move * load(w.row, i)
        store(w.gradient, i, load(w.gradient, i) + change)
        store(w.x, i, put(maximum(load(w.x, i) - change * load(w.free, i), 0.0), j - i, after))


@step
def _pivot(w: Workspace, row: Any, j: int, count: int, free: float) -> None:
    """Append the term that frees (1.0) or binds (0.0) variable j, whose row of T is `row`."""
    term, diagonal = address(w.terms, count * w.stride), row[j]
    for i in range(0, w.width, LANES):
        store(term, i, put(load(row, i), j - i, diagonal + (1 - 2 * free)))
        store(w.free, i, put(load(w.free, i), j - i, free))
    w.weights[count], w.partners[count] = -1.0 / diagonal, count * w.stride


@step
def pair_up(w: Workspace, count: int) -> None:
    """Make rows `count` and `count + 1` of the terms, u and v, subtract uv' + vu' from T."""
    w.weights[count] = w.weights[count + 1] = -1.0
    w.partners[count], w.partners[count + 1] = (count + 1) * w.stride, count * w.stride


@step
def _bind(w: Workspace, leaving: int, entering: int, count: int, spare: int, noise: float) -> tuple[int, int]:
    """Bind a variable that reached zero. `spare` counts free variables beyond the rank of B."""
    form_row(w, w.other, leaving, matrix_row(w, leaving), 0, count)
    w.other[leaving] -= 2.0
    w.x[leaving] = w.gradient[leaving] = 0.0
    coupling = w.row[leaving]
    if spare > 0 and -w.other[leaving] > noise * (1 + coupling * coupling):
        _pivot(w, w.other, leaving, count, 0.0)
        return count + 1, spare - 1
    # B would lose rank without `leaving`, so `entering` replaces it and a multiplier absorbs its gradient.
    first, second = address(w.terms, count * w.stride), address(w.terms, (count + 1) * w.stride)
    shift, tilt = -w.gradient[entering] / coupling, 0.5 * w.row[entering] / coupling
    w.other[leaving] = 1.0
    w.row[entering] -= 1.0
    for i in range(0, w.width, LANES):
        other = load(w.other, i)
        store(w.gradient, i, load(w.gradient, i) + shift * other)
        store(first, i, other)
        store(second, i, (load(w.row, i) - tilt * other) / coupling)
    pair_up(w, count)
    w.free[leaving], w.free[entering] = 0.0, 1.0
    return count + 2, spare


@step
def minimise_on_face(w: Workspace, face: Any, rank: int) -> None:
    """From x = 0, free every variable of the face with no regard to signs. Dependent ones stay at zero."""
    count = 2 * rank
    for i in range(0, w.width, LANES):
        store(w.x, i, 0.0)
    for j in range(w.size):
        if face[j] == 0 or w.free[j] != 0:
            continue
        form_row(w, w.row, j, matrix_row(w, j), 0, count)
        if w.row[j] > FLAT:
            move = -w.gradient[j] / w.row[j]
            for i in range(0, w.width, LANES):
                change = move * load(w.row, i)
                store(w.gradient, i, load(w.gradient, i) + change)
                store(w.x, i, put(load(w.x, i) - change * load(w.free, i), j - i, move))
            _pivot(w, w.row, j, count, 1.0)
            count += 1
