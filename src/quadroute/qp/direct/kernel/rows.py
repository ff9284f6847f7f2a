"""Choose the variable to move, and form its row of the tableau.

Once the terms outgrow the cache, reading them is the whole cost of a pivot. One pass then forms the rows of
several likely candidates, and each later needs only the few terms that came after it.
"""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.vectors import (
    LANES,
    address,
    if_less,
    load,
    minimum,
    smallest,
    spread,
    store,
    tag,
    tagged,
)
from quadroute.qp.direct.kernel.workspace import CANDIDATES, Workspace, combine
from quadroute.runtime.kernels import step

_FIRST = -1e300
_CACHED_NUMBERS = 12_000
# A candidate whose row is ready is taken if its gradient is this share of the most negative one.
_GOOD_ENOUGH = 0.5


@step
def best_price(w: Workspace) -> float:
    """The most negative gradient of a bound variable, tagged with its index.

    A variable that is positive but not yet free, from a start or a blocked step, comes before all others.
    """
    best = spread(np.inf)
    for i in range(0, w.width, LANES):
        price = if_less(0.0, load(w.x, i), _FIRST, load(w.gradient, i))
        price = if_less(0.0, load(w.free, i), 1.0, minimum(price + load(w.margin, i), 1.0))
        best = minimum(tagged(price, i), best)
    return smallest(best)


@step
def form_row(w: Workspace, out: Any, j: int, base: Any, first: int, count: int) -> None:
    """Row j of T, but for the -2 on a free variable's diagonal. `base` holds it up to term `first`."""
    for p in range(first, count):
        w.factors[p - first] = w.weights[p] * w.terms[p * w.stride + j]
    combine(out, base, w.terms, address(w.partners, first), w.factors, count - first, w.width)


@step
def matrix_row(w: Workspace, j: int) -> Any:
    return address(w.matrix, j * w.stride)


@step
def next_row(w: Workspace, price: float, count: int, ready: int) -> tuple[int, int]:
    """Form `row` for a variable about as good as `price`, and return it.

    `ready` is the number of terms in the candidates' rows, or 0 if there are none; it is returned too.
    """
    j, base, first = tag(price), matrix_row(w, tag(price)), 0
    if count * w.width > _CACHED_NUMBERS and w.width > LANES:
        slot = _best_candidate(w, price) if ready else -1
        if slot < 0:
            _form_candidates(w, count)
            slot, ready = 0, count
        j, base, first = w.offsets[slot], address(w.candidates, slot * w.stride), ready
    form_row(w, w.row, j, base, first, count)
    return j, ready


@step
def _best_candidate(w: Workspace, price: float) -> int:
    best, lowest = -1, _GOOD_ENOUGH * price
    for slot in range(CANDIDATES):
        j = w.offsets[slot]
        own = (_FIRST if w.x[j] > 0 else w.gradient[j]) + w.margin[j]
        if w.free[j] == 0 and own < lowest:
            best, lowest = slot, own
    return best


@step
def _form_candidates(w: Workspace, count: int) -> None:
    for slot in range(CANDIDATES):
        j = w.offsets[slot] = tag(best_price(w))
        w.free[j] += 1.0
        for p in range(count):
            w.factors[CANDIDATES * p + slot] = w.weights[p] * w.terms[p * w.stride + j]
    for slot in range(CANDIDATES):
        w.free[w.offsets[slot]] -= 1.0
    for i in range(0, w.width, 2 * LANES):
        # An odd last vector is done together with the one before it, again.
        _form_columns(w, min(i, w.width - 2 * LANES), count)


@step
def _form_columns(w: Workspace, i: int, count: int) -> None:
    """Two vectors of each candidate's row, with all eight sums in registers."""
    first, second = _pair(matrix_row(w, w.offsets[0]), i), _pair(matrix_row(w, w.offsets[1]), i)
    third, fourth = _pair(matrix_row(w, w.offsets[2]), i), _pair(matrix_row(w, w.offsets[3]), i)
    for p in range(count):
        term, factors = _pair(w.terms, w.partners[p] + i), address(w.factors, CANDIDATES * p)
        first, second = _add(first, factors[0], term), _add(second, factors[1], term)
        third, fourth = _add(third, factors[2], term), _add(fourth, factors[3], term)
    for slot, (left, right) in enumerate((first, second, third, fourth)):
        store(w.candidates, slot * w.stride + i, left)
        store(w.candidates, slot * w.stride + i + LANES, right)


@step
def _pair(row: Any, i: int) -> Any:
    return load(row, i), load(row, i + LANES)


@step
def _add(sums: Any, factor: float, term: Any) -> Any:
    return sums[0] + factor * term[0], sums[1] + factor * term[1]
