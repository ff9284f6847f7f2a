"""How a solve can end, and the error for each way of failing."""

from typing import Any

import numpy as np

# In rising order of what overrules what. DOUBTFUL and STALLED pass only between methods: the first has met
# `tol` but may not have the least misfit, and the second has not met it.
OPTIMAL, DOUBTFUL, STALLED, INACCURATE, PIVOT_LIMIT = range(5)
INFEASIBLE, UNBOUNDED, NOT_FINITE, NOT_SYMMETRIC, NOT_CONVEX = range(5, 10)
_STOPS = ("optimal", "inaccurate", "inaccurate", "inaccurate", "pivot_limit")
NAMES = np.array([*_STOPS, "infeasible", "unbounded", "not_finite", "not_symmetric", "not_convex"])


class SolveError(RuntimeError):
    """No answer could be certified."""


class InfeasibleError(SolveError):
    """No nonnegative x meets the equality constraints."""


class NotConvexError(SolveError, ValueError):
    """A has negative curvature. That is malformed input, though CG finds it only part-way through a solve."""


_ERRORS: dict[int, tuple[type[Exception], str]] = {
    INACCURATE: (
        SolveError,
        "no answer could be certified at tol={tol:g}, with the residual at {residual:.2g}; "
        "raise tol, add a ridge or use float64",
    ),
    PIVOT_LIMIT: (SolveError, "the pivot limit was reached at residual {residual:.2g}; raise max_pivots"),
    INFEASIBLE: (InfeasibleError, "the constraints are infeasible: no x >= 0 meets them"),
    UNBOUNDED: (
        SolveError,
        "there is no minimum: the objective is unbounded below along a direction in which A is singular",
    ),
    NOT_FINITE: (
        ValueError,
        "the input holds NaN or infinity, or is too large to multiply; only b may hold -inf",
    ),
    NOT_SYMMETRIC: (ValueError, "A is not symmetric; pass (A + A.T) / 2 if that is what you mean"),
    NOT_CONVEX: (
        NotConvexError,
        "A is not positive semidefinite: it has a direction of negative curvature; if it is singular and "
        "was rounded to fewer digits, add about n times that rounding to its diagonal",
    ),
}


def raise_on_failure(codes: np.ndarray, residuals: Any, tol: float) -> None:
    """Raise the error of the first problem that is not solved."""
    failures = np.count_nonzero(codes)
    if not failures:
        return
    first = np.flatnonzero(codes)[0]
    error, message = _ERRORS[max(codes[first], INACCURATE)]
    where = f"problem {first} ({failures} of {len(codes)} failed): " if len(codes) > 1 else ""
    raise error(where + message.format(residual=float(residuals[first]), tol=tol))
