"""What a solve returns."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from torch import Tensor

from quadroute.qp.outcome import METHODS
from quadroute.qp.problem.condition import estimate_condition
from quadroute.qp.problem.hessian import Hessian
from quadroute.qp.problem.matrices import as_matrix, work_device
from quadroute.qp.problem.settings import Settings
from quadroute.qp.status import NAMES, OPTIMAL


@dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """Arrays or tensors with the batch's leading axes. `status`, `method` and `condition` wait for a GPU."""

    _matrix: Any
    _settings: Settings
    x: Any
    multipliers: Any  # v in Ax - b + B'v >= 0; the simplex's comes first
    objective: Any  # 1/2 x'Ax - b'x
    residual: Any  # the largest relative KKT violation
    _misfit: Any
    pivots: Any  # changes of the free set; a block exchange counts once
    matvecs: Any  # products with A, those for the certificate included
    _status: Any
    _method: Any

    @property
    def misfit(self) -> Any:
        """|Zx - y|, without the ridge. None from `solve`, which has no Z."""
        return self._misfit if self._settings.gram else None

    @property
    def solved(self) -> Any:
        """True for each problem that is certified."""
        return self._status == OPTIMAL

    @property
    def status(self) -> Any:
        """ "optimal" or the way of failing: a string, or for a batch a NumPy array of them."""
        return _named(self._status, NAMES)

    @property
    def method(self) -> Any:
        """The method that answered, in the same form as `status`."""
        return _named(self._method, np.array(METHODS))

    @cached_property
    def condition(self) -> Any:
        """A Lanczos estimate of A's condition number, from below."""
        matrix = as_matrix(self._matrix, self.x, work_device(self.x))
        estimates = estimate_condition(Hessian(matrix, self._settings.gram, self._settings.ridge))
        shape = self.objective.shape
        each = estimates.repeat_interleave(prod(shape) // max(len(estimates), 1)).reshape(shape)
        return each if isinstance(self.x, Tensor) else each.numpy()[()]

    def __repr__(self) -> str:
        names = ("x", "objective", "misfit", "residual", "status", "method", "pivots", "matvecs")
        return f"Solution({', '.join(f'{name}={getattr(self, name)!s}' for name in names)})"


def _named(codes: Any, names: np.ndarray) -> Any:
    found = names[codes.cpu().numpy() if isinstance(codes, Tensor) else codes]
    return found if codes.ndim else str(found)
