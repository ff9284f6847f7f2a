"""Least squares with far more columns than rows, on a few of the columns at a time.

With no ridge, some answer has about as many positive entries as Z has rows, so most of Z'Z is never needed.
"""

import numpy as np
import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.direct.active_set import solve_by_active_set
from quadroute.qp.outcome import Outcome
from quadroute.qp.problem.matrices import as_tensor
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import DOUBTFUL, OPTIMAL

_MIN_ADDED, _MAX_ROUNDS, _AIM = 32, 50, 1e-12


def solve_wide(problem: Problem) -> Outcome[np.ndarray]:
    """Solve one problem on the support and the columns that most want to join it, until none does."""
    quadratic, Z = Quadratic.of(problem), problem.hessian.matrix.entries()
    if quadratic.fault:
        return problem.unsolved(int(quadratic.fault))
    x, pulls, pivots, products = quadratic.start, quadratic.b / quadratic.scale, 0, 0
    for _ in range(_MAX_ROUNDS):
        columns = _next_columns(x, pulls, max(Z.shape[1], _MIN_ADDED))
        part = solve_by_active_set(problem._replace(start=x.numpy()).on_columns(Z, columns))
        if part.status > DOUBTFUL:
            break
        x = torch.zeros_like(x).index_copy_(1, torch.from_numpy(columns), as_tensor(part.x))
        pivots, products = pivots + part.pivots[0], products + part.matvecs[0] + 1
        gradient, v = quadratic.gradient(x), as_tensor(part.multipliers) - quadratic.offset
        pulls = _pulls(quadratic, x, gradient, v)
        if not np.delete(pulls.numpy(), columns).any():
            # The kernel has judged the face, so what is left to judge is whether the other columns are clear.
            outcome = certificate.conclude(quadratic, x, gradient, v, 1e-6 if part.status == OPTIMAL else 0.0)
            outcome.pivots[0], outcome.matvecs[0] = pivots, products
            return outcome
    return problem.unsolved()


def _next_columns(x: Tensor, pulls: Tensor, added: int) -> np.ndarray:
    kept = min(int((x > 0).sum()), 2 * added)
    return np.union1d(x[0].topk(kept).indices, pulls[0].topk(added).indices)


def _pulls(problem: Quadratic, x: Tensor, gradient: Tensor, v: Tensor) -> Tensor:
    """How steeply each bound variable leads downhill, if by more than rounding."""
    aim = min(problem.settings.tol, _AIM)
    wanted = (certificate.violations(problem, x, gradient, v, strict=True) > aim) & (x == 0)
    return -(gradient + problem.columns_times(v)) / problem.scale * wanted
