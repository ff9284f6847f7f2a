"""Least squares with far more columns than rows, on a few of the columns at a time.

With no ridge, some answer has about as many positive entries as Z has rows, so most of Z'Z is never needed.
"""

import numpy as np
import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.direct import solve_direct
from quadroute.qp.matrices import as_tensor
from quadroute.qp.problem import Problem, build_problem
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.status import OPTIMAL

_COLUMNS_PER_ROW, _MAX_ROWS = 4, 1024
# One problem here takes about as long as forming and loading this many entries of Z'Z.
_ENTRIES_PER_PROBLEM = 500_000
_MIN_ADDED, _MAX_ROUNDS, _AIM = 32, 50, 1e-12


def is_wide(batch: Batch, settings: Settings) -> bool:
    """Whether this way pays."""
    if not (settings.gram and batch.is_dense):
        return False
    count, height, size = batch.matrix.shape
    if size**2 * count < _ENTRIES_PER_PROBLEM * len(batch.vector):
        return False
    is_plain = not settings.ridge and batch.B is None and settings.max_pivots is None
    return is_plain and settings.method != "cg" and 0 < height <= min(size // _COLUMNS_PER_ROW, _MAX_ROWS)


def solve_wide(one: Batch, settings: Settings) -> Outcome | None:
    """Solve on the support and the columns that most want to join it, until none does. None if that fails."""
    problem, status, _ = build_problem(one, settings)
    if status != OPTIMAL:
        return None
    x = torch.zeros_like(problem.b) if one.start is None else as_tensor(one.start)
    pulls, counts = problem.b / problem.scale, np.zeros((3, 1), np.int32)
    for _ in range(_MAX_ROUNDS):
        columns = _next_columns(x, pulls, max(one.matrix.shape[1], _MIN_ADDED))
        narrow = one._replace(matrix=one.matrix.take(columns, 2), start=x.numpy()[:, columns])
        part = solve_direct(narrow, settings)
        if part.counts[0, 0] != OPTIMAL:
            return None
        x = torch.zeros_like(x).index_copy_(1, torch.from_numpy(columns), as_tensor(part.x))
        counts += part.counts
        counts[2] += 1
        pulls, residual = _pulls(problem, x, as_tensor(part.multipliers))
        if not np.delete(pulls.numpy(), columns).any():
            found = part._replace(x=x.numpy(), residual=residual.numpy(), counts=counts)
            return found if residual <= settings.tol else None
    return None


def _next_columns(x: Tensor, pulls: Tensor, added: int) -> np.ndarray:
    kept = min(int((x > 0).sum()), 2 * added)
    return np.union1d(x[0].nan_to_num().topk(kept).indices, pulls[0].topk(added).indices)


def _pulls(problem: Problem, x: Tensor, multipliers: Tensor) -> tuple[Tensor, Tensor]:
    """How steeply each bound variable leads downhill, if by more than rounding, and the residual."""
    gradient, v = problem.gradient(x), multipliers - problem.offset
    aim = problem.settings.tol if problem.settings.single else min(problem.settings.tol, _AIM)
    wanted = (certificate.violations(problem, x, gradient, v, strict=True) > aim) & (x == 0)
    pulls = -(gradient + problem.columns_times(v)) / problem.scale
    return pulls * wanted, certificate.residual(problem, x, gradient, v)
