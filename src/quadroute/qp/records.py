"""What passes between the public calls and the paths: a flat batch, its settings and its outcome."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from quadroute.qp.precision import DOUBLE_DEPENDENT, DOUBLE_TOL, SINGLE_DEPENDENT
from quadroute.qp.status import INACCURATE, INFEASIBLE


class Settings(NamedTuple):
    """Checked options. A tuple, because one tiny problem has only microseconds to spend."""

    simplex: bool = False
    gram: bool = False  # the matrix is Z and the vector y, so A = Z'Z + ridge * I and b = Z'y
    ridge: float = 0.0
    single: bool = False  # x is returned, and certified, in float32
    method: str = "auto"
    tol: float = DOUBLE_TOL
    max_pivots: int | None = None
    preconditioner: Any = "auto"
    check: bool = True

    @property
    def dependent(self) -> float:
        return SINGLE_DEPENDENT if self.single else DOUBLE_DEPENDENT

    def pivot_limit(self, size: int) -> int:
        return 200 * size + 1000 if self.max_pivots is None else self.max_pivots


class Batch(NamedTuple):
    """`count` problems, in NumPy or torch. Each of a stack's K matrices serves count / K of them in a row."""

    matrix: Any  # (K, rows, n), or one sparse matrix or operator
    vector: Any  # (count, rows)
    B: Any  # (K, m, n) or None; it includes the row of ones if there is also a simplex
    c: Any  # (count, m) or None
    start: Any  # (count, n) or None
    memory: Any = None  # for a single problem in CG, the `Memory` that it draws on and adds to

    @property
    def is_dense(self) -> bool:
        return len(self.matrix.shape) == 3

    def part(self, first: int, last: int) -> "Batch":
        """Problems `first` to `last`. Each stack comes back with one matrix in all, or one for each."""
        count = len(self.vector)

        def stack(matrices: Any) -> Any:
            if matrices is None or len(matrices.shape) == 2:
                return matrices
            repeat = count // len(matrices)
            if repeat == 1 or first // repeat == (last - 1) // repeat:
                return matrices[first // repeat : (last - 1) // repeat + 1]
            return matrices[np.arange(first, last) // repeat]

        vector, c, start = (v if v is None else v[first:last] for v in (self.vector, self.c, self.start))
        return Batch(stack(self.matrix), vector, stack(self.B), c, start, self.memory)


class Outcome(NamedTuple):
    """One row for each problem."""

    x: Any
    multipliers: Any
    objective: Any
    residual: Any
    counts: Any  # (3, count): status, pivots, matvecs

    @staticmethod
    def empty(count: int, size: int, rows: int) -> "Outcome":
        x, multipliers = np.empty((count, size)), np.zeros((count, rows))
        return Outcome(x, multipliers, np.empty(count), np.empty(count), np.empty((3, count), np.int32))

    @staticmethod
    def unsolved(count: int, size: int, rows: int, status: int = INACCURATE) -> "Outcome":
        outcome = Outcome.empty(count, size, int(rows))
        outcome.counts[:] = 0
        outcome.fail(slice(None), status)
        return outcome

    def fail(self, problems: Any, status: Any) -> None:
        """Record problems that have no point to return. x is zero if none is feasible, and otherwise NaN."""
        self.counts[0, problems] = status
        self.x[problems], self.objective[problems], self.residual[problems] = np.nan, np.nan, np.inf
        self.x[self.counts[0] == INFEASIBLE] = 0.0

    def map(self, convert: Callable[[Any], Any]) -> "Outcome":
        return Outcome._make(convert(part) for part in self)

    def on(self, device: torch.device) -> "Outcome":
        return self.map(partial(torch.as_tensor, device=device))

    def put(self, problems: Any, other: "Outcome") -> None:
        for mine, theirs in zip(self[:4], other[:4], strict=True):
            mine[problems] = theirs
        self.counts[:, problems] = other.counts

    def with_offset(self, offset: Any) -> "Outcome":
        """Put back the constant, (count, 1), that was taken out of b on the simplex."""
        return self._replace(multipliers=self.multipliers + offset, objective=self.objective - offset[:, 0])
