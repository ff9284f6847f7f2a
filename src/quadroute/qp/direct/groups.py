"""Small problems with one simplex for each group of variables, by an active set on a dense tableau.

    minimise x'Ax / 2 - b'x   with x >= 0, and the variables of group g summing to totals[g]

A variable is free, or bound at zero. Its slack is its gradient less its group's multiplier. At the minimum
over the free variables, their slacks are zero. `values[i]` is x[i] for a free variable and its slack for a
bound one; the other of the two is its control, and `tableau[j]` says how the values follow control j.

A group always keeps a free variable, so the equalities cost nothing. A variable is freed only along a
direction that curves, so A may be singular.
"""

import numpy as np

from quadroute.runtime.kernels import FAST_MATH, kernel, step

FAILED = -1
# A slack or a curvature counts as zero below this share of the terms that it is summed from.
_ROUNDING = 1e-14
_FLAT = 1e-12
_PIVOTS_PER_VARIABLE = 20
_REFINEMENTS = 4
# Rows are padded to whole vectors, so that a pivot has no scalar remainder.
_LANES = 16


@step(fastmath=FAST_MATH)
def _start(A: np.ndarray, b: np.ndarray, group: np.ndarray, totals: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Give each group's total, in turn, to the variable where it costs least. Return those variables."""
    first = np.full(len(totals), -1)
    following = np.empty(len(b), np.int64)
    for i in range(len(b)):
        following[i], first[group[i]] = first[group[i]], i
    gradient = -b
    x[:] = 0.0
    for g, total in enumerate(totals):
        best, i = first[g], following[first[g]]
        while i >= 0:
            if gradient[i] + total * A[i, i] / 2 < gradient[best] + total * A[best, best] / 2:
                best = i
            i = following[i]
        first[g], x[best] = best, total
        for i in range(len(b)):
            gradient[i] += total * A[best, i]
    return first


@step(fastmath=FAST_MATH)
def _first_tableau(A: np.ndarray, group: np.ndarray, holder: np.ndarray) -> np.ndarray:
    """With one free variable in each group, raising a bound variable lowers its group's holder alone."""
    size = len(group)
    tableau = np.zeros((size, -(-size // _LANES) * _LANES))
    bound = np.flatnonzero(holder[group] != np.arange(size))
    holders = holder[group[bound]]
    for row, j in enumerate(bound):
        holder_j = holders[row]
        for k in range(len(bound)):
            i, holder_i = bound[k], holders[k]
            tableau[j, i] = (A[j, i] - A[holder_j, i]) - (A[j, holder_i] - A[holder_j, holder_i])
        tableau[j, holder_j] = -1.0
        tableau[holder_j, j] = 1.0
    return tableau


@step(fastmath=FAST_MATH)
def _exchange(tableau: np.ndarray, pivot_row: np.ndarray, control: int, value: int) -> None:
    """Let a control and a value change roles."""
    inverse = 1.0 / tableau[control, value]
    for i in range(len(pivot_row)):
        pivot_row[i] = tableau[control, i] * inverse
    for j in range(len(tableau)):
        factor = tableau[j, value]
        if factor != 0.0:
            for i in range(len(pivot_row)):
                tableau[j, i] -= factor * pivot_row[i]
            tableau[j, value] = -factor * inverse
    for i in range(len(pivot_row)):
        tableau[control, i] = pivot_row[i]
    tableau[control, value] = inverse


@step
def _hand_over(tableau: np.ndarray, pivot_row: np.ndarray, leaving: int, entering: int) -> None:
    """Replace a group's only free variable. Neither could change sides alone."""
    _exchange(tableau, pivot_row, entering, leaving)
    _exchange(tableau, pivot_row, leaving, entering)
    for i in range(len(tableau)):
        tableau[leaving, i], tableau[entering, i] = tableau[entering, i], tableau[leaving, i]
    for j in range(len(tableau)):
        tableau[j, leaving], tableau[j, entering] = tableau[j, entering], tableau[j, leaving]


@step(fastmath=FAST_MATH)
def _free_variable(
    entering: int,
    A: np.ndarray,
    group: np.ndarray,
    tableau: np.ndarray,
    pivot_row: np.ndarray,
    values: np.ndarray,
    free: np.ndarray,
    free_in_group: np.ndarray,
) -> int:
    """Raise a bound variable until its slack is zero, binding any that reach zero first. Count pivots."""
    raised = 0.0
    for pivots in range(1, len(group) + 1):
        curvature = tableau[entering, entering]
        length = -values[entering] / curvature if curvature > _FLAT * A[entering, entering] else np.inf
        leaving = -1
        for i in range(len(group)):
            fall = -tableau[entering, i]
            if free[i] & (fall > _FLAT) & (values[i] < length * fall):
                if free_in_group[group[i]] == 1 and group[i] != group[entering]:
                    continue  # It holds its group's whole total, so its fall is only rounding.
                length, leaving = max(values[i], 0.0) / fall, i
        if not length < np.inf:
            break
        raised += length
        for i in range(len(values)):
            values[i] += length * tableau[entering, i]

        if leaving < 0:
            _exchange(tableau, pivot_row, entering, entering)
            free[entering], values[entering] = True, raised
            free_in_group[group[entering]] += 1
            return pivots
        free[leaving], values[leaving] = False, 0.0
        if free_in_group[group[leaving]] == 1:
            _hand_over(tableau, pivot_row, leaving, entering)
            slack = values[entering]
            free[entering], values[entering] = True, raised
            for i in range(len(values)):
                values[i] -= slack * tableau[entering, i]
            return pivots
        _exchange(tableau, pivot_row, leaving, leaving)
        free_in_group[group[leaving]] -= 1
    return FAILED


@step(fastmath=FAST_MATH)
def _refresh(
    A: np.ndarray,
    b: np.ndarray,
    group: np.ndarray,
    x: np.ndarray,
    tableau: np.ndarray,
    values: np.ndarray,
    free: np.ndarray,
    multipliers: np.ndarray,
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
        if free[i]:
            multipliers[group[i]] = total
    for i in range(len(b)):
        values[i] = x[i] if free[i] else gradient[i] - multipliers[group[i]]
    for j in range(len(b)):
        slack = gradient[j] - multipliers[group[j]]
        if free[j] and slack != 0.0:
            for i in range(len(values)):
                values[i] -= slack * tableau[j, i]
    return noise


@step
def _most_negative_slack(values: np.ndarray, free: np.ndarray, noise: float) -> int:
    entering, lowest = -1, -noise
    for i in range(len(free)):
        slack = 0.0 if free[i] else values[i]
        if slack < lowest:
            entering, lowest = i, slack
    return entering


@step
def _read_answer(
    values: np.ndarray, free: np.ndarray, group: np.ndarray, totals: np.ndarray, x: np.ndarray
) -> None:
    sums = np.zeros(len(totals))
    for i in range(len(x)):
        x[i] = max(values[i], 0.0) if free[i] else 0.0
        sums[group[i]] += x[i]
    for i in range(len(x)):
        if x[i] > 0.0:
            x[i] = x[i] / sums[group[i]] * totals[group[i]]


@kernel
def solve_groups(
    A: np.ndarray,
    b: np.ndarray,
    group: np.ndarray,
    totals: np.ndarray,
    x: np.ndarray,
    multipliers: np.ndarray,
) -> int:
    """Fill `x` (n,) and `multipliers` (groups,). Return the pivots taken, or FAILED. x is feasible anyway.

    `A` (n, n) is positive semidefinite. `group` (n,) gives each variable's group. Every group has a variable,
    and a total of at least zero. The caller checks all that, and certifies the answer.
    """
    holder = _start(A, b, group, totals, x)
    tableau = _first_tableau(A, group, holder)
    values, pivot_row = np.zeros(tableau.shape[1]), np.empty(tableau.shape[1])
    free = np.zeros(len(b), np.bool_)
    free[holder] = True
    free_in_group = np.ones(len(totals), np.int64)

    pivots = 0
    for _ in range(_REFINEMENTS + 1):
        noise = _refresh(A, b, group, x, tableau, values, free, multipliers)
        before = pivots
        while True:
            entering = _most_negative_slack(values, free, noise)
            if entering < 0:
                break
            taken = _free_variable(entering, A, group, tableau, pivot_row, values, free, free_in_group)
            pivots += taken
            if taken == FAILED or pivots > _PIVOTS_PER_VARIABLE * len(b):
                return FAILED
        _read_answer(values, free, group, totals, x)
        if pivots == before:
            return pivots
    return FAILED
