"""A call's options."""

from math import inf
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from quadroute.qp.precision import DOUBLE, SINGLE, Precision


class Settings(NamedTuple):
    """A tuple, because one tiny problem has only microseconds to spend."""

    simplex: bool = False
    method: str = "auto"
    max_pivots: int | None = None
    preconditioner: Any = "auto"
    check: bool = True
    gram: bool = False  # the matrix is Z and the vector y, so A = Z'Z + ridge * I and b = Z'y
    ridge: float = 0.0
    tol: float = DOUBLE.tol
    single: bool = False  # the matrix and the vector came in float32, and so will x
    coarse: bool = False  # the matrix did, whatever the vector

    @property
    def precision(self) -> Precision:
        return SINGLE if self.single else DOUBLE

    @property
    def slack(self) -> float:
        return (SINGLE if self.coarse else DOUBLE).slack

    def pivot_limit(self, size: int) -> int:
        return 200 * size + 1000 if self.max_pivots is None else self.max_pivots


def check_settings(given: Settings, tol: float | None, *, single: bool, coarse: bool) -> Settings:
    """Refuse options that make no sense, and fill in what depends on the dtypes."""
    simplex, method, max_pivots, preconditioner, check, gram, ridge, *_ = given
    if method not in ("auto", "direct", "cg"):
        raise ValueError(f'method must be "auto", "direct" or "cg", got {method!r}')
    if type(ridge) is not float and (np.ndim(ridge) or getattr(ridge, "requires_grad", False)):
        raise ValueError("ridge must be one number, with no gradient; for more, add rows to Z and zeros to y")
    if not 0 <= ridge < inf:
        raise ValueError(f"ridge must be finite and at least 0, got {ridge}")
    if tol is None:
        tol = SINGLE.tol if single else DOUBLE.tol
    elif not 0 < tol < 1:
        raise ValueError(f"tol is relative and must lie between 0 and 1, got {tol}")
    if max_pivots is not None and not (isinstance(max_pivots, Integral) and 0 <= max_pivots < 2**31):
        raise ValueError(f"max_pivots must be a whole number from 0 to 2**31 - 1, got {max_pivots}")
    if preconditioner is None:
        preconditioner = "none"
    elif isinstance(preconditioner, str) and preconditioner not in ("auto", "jacobi", "none"):
        raise ValueError(
            f'preconditioner must be "auto", "jacobi", None or an inverse, got {preconditioner!r}'
        )
    max_pivots = None if max_pivots is None else int(max_pivots)
    simplex, ridge, tol = bool(simplex), float(ridge), float(tol)
    return Settings(simplex, method, max_pivots, preconditioner, check, gram, ridge, tol, single, coarse)
