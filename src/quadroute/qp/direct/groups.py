"""Small problems with one simplex for each group of variables, by an active set on a dense tableau.

    minimise x'Ax / 2 - b'x   with x >= 0, and the variables of group g summing to totals[g]

In each group, one variable, its holder, takes what the others leave, so the equalities vanish. Each other
variable has a row of the tableau, and a slack: its gradient less its holder's. It is either free, with slack
zero, or bound, with x zero. Row j says how the free x and the bound slacks follow j's own zero as that rises.

A variable is freed only along a direction that curves, so A may be singular.
"""

from typing import NamedTuple

import numpy as np

from quadroute._compat import NO_REFERENCE_COUNTS
from quadroute.runtime.kernels import FAST_MATH, kernel, step

FAILED = -1
# A slack or a curvature counts as zero below this share of the terms that it is summed from.
_ROUNDING = 1e-14
_FLAT = 1e-12
_PIVOTS_PER_VARIABLE = 20
_REFINEMENTS = 4
# Rows are padded to whole vectors, so that a pivot has no scalar remainder.
_LANES = 16

_inner_step = step(fastmath=FAST_MATH, forceinline=True, **NO_REFERENCE_COUNTS)


class _Rows(NamedTuple):
    """The variables that are not holders, sorted by group."""

    variable: np.ndarray
    group: np.ndarray
    x: np.ndarray
    slack: np.ndarray
    free: np.ndarray
    was_free: np.ndarray  # Scratch for a change of holder.


class _Groups(NamedTuple):
    holder: np.ndarray
    held: np.ndarray  # The holder's x.
    first_row: np.ndarray  # (groups + 1,)


@step(fastmath=FAST_MATH)
def _start(A: np.ndarray, b: np.ndarray, group: np.ndarray, totals: np.ndarray) -> tuple[_Rows, _Groups]:
    """Give each group's total, in turn, to the variable where it costs least."""
    last, before = np.full(len(totals), -1), np.empty(len(b), np.int64)
    for i in range(len(b)):
        before[i], last[group[i]] = last[group[i]], i
    size = len(b) - len(totals)
    variable, row_group = np.empty(size, np.int64), np.empty(size, np.int64)
    holder, first_row = np.empty(len(totals), np.int64), np.zeros(len(totals) + 1, np.int64)
    gradient, row = -b, 0
    for g, total in enumerate(totals):
        best, i = last[g], before[last[g]]
        while i >= 0:
            variable[row], row_group[row] = i, g
            if gradient[i] + total * A[i, i] / 2 < gradient[best] + total * A[best, best] / 2:
                variable[row], best = best, i
            row, i = row + 1, before[i]
        holder[g], first_row[g + 1] = best, row
        for i in range(len(b)):
            gradient[i] += total * A[best, i]
    free = np.zeros(size, np.bool_)
    rows = _Rows(variable, row_group, x=np.zeros(size), slack=np.zeros(size), free=free, was_free=free.copy())
    return rows, _Groups(holder, totals.copy(), first_row)


@step(fastmath=FAST_MATH)
def _first_tableau(A: np.ndarray, rows: _Rows, groups: _Groups) -> np.ndarray:
    """With every row bound, it is the curvature between moves from a holder to a variable."""
    size = len(rows.x)
    tableau = np.zeros((size + 1, -(-size // _LANES) * _LANES))  # The last row is scratch.
    change = np.empty(len(A))
    for j in range(size):
        variable, holder = rows.variable[j], groups.holder[rows.group[j]]
        for i in range(len(A)):
            change[i] = A[variable, i] - A[holder, i]
        for i in range(j + 1):
            tableau[i, j] = tableau[j, i] = change[rows.variable[i]] - change[groups.holder[rows.group[i]]]
    return tableau


@_inner_step
def _pivot(tableau: np.ndarray, rows: _Rows, row: int) -> None:
    """Free a bound row, or bind a free one."""
    size, width = len(rows.x), tableau.shape[1]
    inverse = 1.0 / tableau[row, row]
    scaled = tableau[size]
    for i in range(width):
        scaled[i] = tableau[row, i] * inverse
    for j in range(size):
        factor = tableau[j, row]
        if factor != 0.0:
            for i in range(width):
                tableau[j, i] -= factor * scaled[i]
            tableau[j, row] = -factor * inverse
    for i in range(width):
        tableau[row, i] = scaled[i]
    tableau[row, row] = inverse
    rows.free[row] = not rows.free[row]


@_inner_step
def _change_holder(tableau: np.ndarray, rows: _Rows, groups: _Groups, g: int, rising: int) -> int:
    """Replace a spent holder by a free row, or else by the rising one. Return the row that it gets."""
    start, stop = groups.first_row[g], groups.first_row[g + 1]
    heir = rising
    for row in range(start, stop):
        if rows.free[row] and (heir == rising or rows.x[row] > rows.x[heir]):
            heir = row
    # Between bound rows, the change is one of basis alone. So the free ones are bound for its duration.
    for row in range(start, stop):
        rows.was_free[row] = rows.free[row]
        if rows.free[row]:
            _pivot(tableau, rows, row)

    for i in range(len(rows.x)):
        own = tableau[heir, i]
        for row in range(start, stop):
            tableau[row, i] = -own if row == heir else tableau[row, i] - own
    for i in range(len(rows.x)):
        own = tableau[i, heir]
        for row in range(start, stop):
            tableau[i, row] = -own if row == heir else tableau[i, row] - own
    own = rows.slack[heir]
    for row in range(start, stop):
        rows.slack[row] = -own if row == heir else rows.slack[row] - own
    rows.variable[heir], groups.holder[g] = groups.holder[g], rows.variable[heir]
    groups.held[g], rows.x[heir] = rows.x[heir], 0.0

    for row in range(start, stop):
        if rows.was_free[row] and row != heir:
            _pivot(tableau, rows, row)
    return heir


@_inner_step
def _raise_row(
    A: np.ndarray, tableau: np.ndarray, rows: _Rows, groups: _Groups, falls: np.ndarray, row: int
) -> int:
    """Raise a bound x until its slack is zero, binding those that run out on the way. Count the pivots."""
    x, slack, free, held = rows.x, rows.slack, rows.free, groups.held
    for pivots in range(1, len(x) + 2):
        curvature, variable = tableau[row, row], rows.variable[row]
        length = -slack[row] / curvature if curvature > _FLAT * A[variable, variable] else np.inf
        spent_row = spent_group = -1
        falls.fill(0.0)
        falls[rows.group[row]] = 1.0
        for i in range(len(x)):
            rise = tableau[row, i] * free[i]
            falls[rows.group[i]] += rise
            if (rise < -_FLAT) & (x[i] < -length * rise):
                length, spent_row = max(x[i], 0.0) / -rise, i
        for g in range(len(held)):
            if (falls[g] > _FLAT) & (held[g] < length * falls[g]):
                length, spent_group = max(held[g], 0.0) / falls[g], g
        if not length < np.inf:
            break

        for i in range(len(x)):
            change = length * tableau[row, i]
            x[i] += change * free[i]
            slack[i] += change - change * free[i]
        for g in range(len(held)):
            held[g] -= length * falls[g]
        x[row] += length
        if spent_group >= 0:
            if _change_holder(tableau, rows, groups, spent_group, row) == row:
                return pivots
        else:
            _pivot(tableau, rows, row if spent_row < 0 else spent_row)
            if spent_row < 0:
                slack[row] = 0.0
                return pivots
            x[spent_row] = 0.0
    return FAILED


@step(fastmath=FAST_MATH)
def _refresh(
    A: np.ndarray, b: np.ndarray, x: np.ndarray, tableau: np.ndarray, rows: _Rows, groups: _Groups
) -> float:
    """Undo the rounding that pivots gather, by a Newton step from x. Return the noise in a slack."""
    gradient = np.empty(len(b))
    noise = 0.0
    for i in range(len(b)):
        total, magnitude = -b[i], abs(b[i])
        for j in range(len(b)):
            total += A[i, j] * x[j]
            magnitude += abs(A[i, j] * x[j])
        gradient[i], noise = total, max(noise, _ROUNDING * magnitude)
    for g, holder in enumerate(groups.holder):
        groups.held[g] = x[holder]

    change = np.zeros(tableau.shape[1])
    for row, variable in enumerate(rows.variable):
        rows.x[row] = x[variable]
        rows.slack[row] = gradient[variable] - gradient[groups.holder[rows.group[row]]]
        if rows.free[row]:
            for i in range(len(change)):
                change[i] -= rows.slack[row] * tableau[row, i]
    for row, g in enumerate(rows.group):
        if rows.free[row]:
            rows.x[row], rows.slack[row] = rows.x[row] + change[row], 0.0
            groups.held[g] -= change[row]
        else:
            rows.slack[row] += change[row]
    return noise


@step
def _read_answer(rows: _Rows, groups: _Groups, totals: np.ndarray, x: np.ndarray) -> None:
    for g, holder in enumerate(groups.holder):
        start, stop = groups.first_row[g], groups.first_row[g + 1]
        x[holder] = spent = max(groups.held[g], 0.0)
        for row in range(start, stop):
            x[rows.variable[row]] = max(rows.x[row], 0.0)
            spent += x[rows.variable[row]]
        # Dividing first gives a variable that is alone in its group the total exactly.
        x[holder] = x[holder] / spent * totals[g] if spent > 0 else totals[g]
        for row in range(start, stop):
            x[rows.variable[row]] = x[rows.variable[row]] / spent * totals[g] if spent > 0 else 0.0


@kernel
def solve_groups(A: np.ndarray, b: np.ndarray, group: np.ndarray, totals: np.ndarray, x: np.ndarray) -> int:
    """Fill `x` (n,). Return the pivots taken, or FAILED. x is feasible anyway.

    `A` (n, n) is positive semidefinite. `group` (n,) gives each variable's group. Every group has a variable,
    and a total of at least zero. The caller checks all that, and certifies the answer.
    """
    rows, groups = _start(A, b, group, totals)
    tableau, falls = _first_tableau(A, rows, groups), np.empty(len(totals))
    _read_answer(rows, groups, totals, x)
    pivots = 0
    for _ in range(_REFINEMENTS + 1):
        noise, before = _refresh(A, b, x, tableau, rows, groups), pivots
        while True:
            steepest, lowest = -1, -noise
            for row, slack in enumerate(rows.slack):
                if slack < lowest:
                    steepest, lowest = row, slack
            if steepest < 0:
                break
            taken = _raise_row(A, tableau, rows, groups, falls, steepest)
            pivots += taken
            if taken == FAILED or pivots > _PIVOTS_PER_VARIABLE * len(b):
                return FAILED
        _read_answer(rows, groups, totals, x)
        if pivots == before:
            return pivots
    return FAILED
