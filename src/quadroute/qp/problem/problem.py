"""The one form in which every method gets its work."""

from typing import NamedTuple

import numpy as np

from quadroute.qp.outcome import Outcome, empty_outcome
from quadroute.qp.precision import SINGLE_EPSILON
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.hessian import Hessian
from quadroute.qp.problem.matrices import (
    CPU,
    DenseMatrix,
    as_array,
    as_matrix,
    as_tensor,
    take_stack,
    work_device,
)
from quadroute.qp.problem.settings import Settings
from quadroute.qp.status import INFEASIBLE, STALLED


class Problem(NamedTuple):
    """`count` problems in contiguous float64. Each of a stack's K matrices serves count / K in a row."""

    hessian: Hessian  # A, or Z
    vector: np.ndarray  # (count, rows): b, or y
    B: np.ndarray | None  # (K, m, n); None for bounds alone, and for the simplex alone
    c: np.ndarray | None  # (count, m)
    start: np.ndarray | None  # (count, n)
    settings: Settings

    @staticmethod
    def of(arguments: Arguments, settings: Settings, *, factors: bool) -> "Problem":
        """If it is to be factored it is all on the host. Otherwise the matrix stays on its device."""
        device = CPU if factors else work_device(arguments.vector)
        matrix = as_matrix(arguments.matrix, arguments.vector, device)
        if factors and not (settings.gram or arguments.is_dense):
            matrix = DenseMatrix(matrix.entries())
        B, c, start = (None if part is None else as_array(part) for part in arguments[2:])
        if B is not None and B.shape[1] == 1 and np.all(B == 1) and np.all(c == 1):
            B, c, settings = None, None, settings._replace(simplex=True)
        hessian = Hessian(matrix, settings.gram, settings.ridge)
        return Problem(hessian, as_array(arguments.vector), B, c, start, settings)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of problems, variables and equalities."""
        rows = int(self.settings.simplex) if self.B is None else self.B.shape[1]
        return len(self.vector), self.hessian.size, rows

    @property
    def rounding(self) -> float:
        """The excess misfit that the input's rounding explains, over |y| + |x|. A looser `tol` raises it."""
        precision = self.settings.precision
        rounding = 8 * SINGLE_EPSILON if self.hessian.matrix.is_rough else precision.rounding
        return rounding * max(1.0, self.settings.tol / precision.tol)

    def take(self, problems: np.ndarray) -> "Problem":
        """The problems with these indices, which rise."""
        count = len(self.vector)
        if len(problems) == count:
            return self
        B = None if self.B is None else take_stack(self.B, problems, count)
        c, start = (None if part is None else part[problems] for part in (self.c, self.start))
        return Problem(self.hessian.take(problems, count), self.vector[problems], B, c, start, self.settings)

    def on_columns(self, Z: np.ndarray, columns: np.ndarray) -> "Problem":
        """The same fit with only these columns of its dense Z, for a problem with no B."""
        hessian = Hessian(DenseMatrix(Z.take(columns, 2)), True, self.settings.ridge)
        start = None if self.start is None else self.start.take(columns, 1)
        return self._replace(hessian=hessian, start=start)

    def misfit(self, x: np.ndarray) -> np.ndarray:
        """|Zx - y|, from Z itself."""
        matrix = self.hessian.matrix
        errors = matrix.times(as_tensor(x, matrix.device)).cpu() - as_tensor(self.vector)
        return as_array(errors.norm(dim=1))

    def unsolved(self, status: int | np.ndarray = STALLED) -> Outcome[np.ndarray]:
        """With no point to return. x is zero if none is feasible, and otherwise NaN."""
        outcome = empty_outcome(*self.shape)
        outcome.status[:] = status
        outcome.x[:] = np.where(outcome.status == INFEASIBLE, 0.0, np.nan)[:, None]
        outcome.objective[:], outcome.misfit[:], outcome.residual[:] = np.nan, np.nan, np.inf
        return outcome
