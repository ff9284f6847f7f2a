"""What a solve returns."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import torch

from quadroute.qp.condition import estimate_condition
from quadroute.qp.hessian import Hessian
from quadroute.qp.matrices import as_matrix
from quadroute.qp.records import Settings
from quadroute.qp.recycling import Memory
from quadroute.qp.status import NAMES, OPTIMAL


@dataclass(frozen=True, repr=False, eq=False)
class Solution:
    """Arrays or tensors with the batch's leading axes. Only `status` and `condition` wait for a GPU."""

    x: Any
    objective: Any  # 1/2 x'Ax - b'x
    residual: Any  # the largest relative KKT violation
    multipliers: Any  # v in Ax - b + B'v >= 0; the simplex's comes first
    _counts: Any
    _matrix: Any
    _settings: Settings
    _memory: Memory | None

    @property
    def solved(self) -> Any:
        """True for each problem that is certified."""
        return self._counts[0] == OPTIMAL

    @property
    def status(self) -> Any:
        """ "optimal" or the way of failing: a string, or for a batch a NumPy array of them."""
        codes = self._counts[0]
        names = NAMES[codes.cpu().numpy() if isinstance(codes, torch.Tensor) else codes]
        return names if codes.ndim else str(names)

    @property
    def pivots(self) -> Any:
        """Changes of the free set; a block exchange counts once."""
        return self._counts[1]

    @property
    def matvecs(self) -> Any:
        """Products with A, those for the certificate included."""
        return self._counts[2]

    @cached_property
    def condition(self) -> Any:
        """A Lanczos estimate of A's condition number, from below."""
        hessian = Hessian(as_matrix(self._matrix, self.x), self._settings.gram, self._settings.ridge)
        shape = self.objective.shape
        estimates = estimate_condition(hessian)
        each = estimates.repeat_interleave(prod(shape) // max(len(estimates), 1)).reshape(shape)
        return each if isinstance(self.x, torch.Tensor) else each.numpy()[()]

    def __repr__(self) -> str:
        names = ("x", "objective", "residual", "status", "pivots", "matvecs")
        return f"Solution({', '.join(f'{name}={getattr(self, name)!s}' for name in names)})"
