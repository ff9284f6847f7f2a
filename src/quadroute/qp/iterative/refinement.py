"""Settle a doubtful least-squares answer against Z itself, without leaving its face.

Newton's step u comes from Z'Z, but its right-hand side and its check come from Zx - y, which keeps the digits
that Z'Z loses. The check is a proof by duality. If r = Z(x + u) - y meets the KKT conditions to within the
rounding of Z, then x falls short of the minimum by no more than |Zu|^2 / 2, however ill-conditioned Z is.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.outcome import Outcome, record
from quadroute.qp.problem.matrices import as_array, as_tensor
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import DOUBTFUL, OPTIMAL

_ROUNDS = 5
# A step that was cut short at zero leaves Bx = c. That much is still rounding.
_OFF_ROWS = 1e-13

# From the problems, x and g to u and w, where A u + B'w = g on the support of x and B u = 0.
SupportSolver = Callable[[Problem, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def refine(problem: Problem, solve_on_support: SupportSolver) -> Outcome[np.ndarray]:
    """What cannot be proved stays DOUBTFUL, at the point where it started."""
    quadratic, left = Quadratic.of(problem), np.arange(len(problem.vector))
    x, outcome = quadratic.start, problem.unsolved(DOUBTFUL)
    for rounds in range(_ROUNDS):
        attempt, step = _check(problem.take(left), quadratic, x, solve_on_support)
        proved = attempt.status == OPTIMAL
        kept = proved | (rounds == 0)
        record(outcome, left[kept], Outcome._make(part[kept] for part in attempt))
        outcome.matvecs[left] += 2
        if proved.all():
            break
        left, rows = left[~proved], torch.as_tensor(np.flatnonzero(~proved), device=x.device)
        quadratic = quadratic.take(rows)
        x = certificate.settle(quadratic, (x + step)[rows])
    return outcome


def _check(
    problem: Problem, quadratic: Quadratic, x: Tensor, solve_on_support: SupportSolver
) -> tuple[Outcome[np.ndarray], Tensor]:
    """The verdict on x, and Newton's step from it."""
    hessian, y, root = quadratic.hessian, as_tensor(problem.vector, x.device), problem.settings.ridge**0.5
    errors = hessian.matrix.times(x) - y
    gradient, misfit = hessian.pull_back(errors, x), errors.norm(dim=1)
    fit = misfit.hypot(root * x.norm(dim=1))
    allowed = quadratic.rounding * (y.norm(dim=1) + (x * quadratic.scale).norm(dim=1))
    step, v, proved = torch.zeros_like(x), torch.zeros_like(quadratic.c), fit <= allowed
    if not proved.all():
        u, w = solve_on_support(problem, as_array(x), as_array(-gradient))
        step, v = as_tensor(u, x.device), as_tensor(w, x.device)
        v *= ~proved[:, None]
        shift = hessian.matrix.times(step)
        slopes = hessian.pull_back(errors + shift, x + step) + quadratic.columns_times(v)
        terms = fit[:, None] * quadratic.scale + (quadratic.B * v[:, :, None]).abs().sum(1)
        is_dual = (torch.where(x > 0, slopes.abs(), -slopes) <= quadratic.rounding * terms).all(1)
        proved |= is_dual & (shift.norm(dim=1).hypot(root * step.norm(dim=1)).square() <= 2 * allowed * fit)
    proved &= certificate.row_violation(quadratic, x) <= max(_OFF_ROWS, quadratic.rounding)
    outcome = certificate.conclude(quadratic, x, gradient + quadratic.offset, v - quadratic.offset)
    is_optimal = proved.numpy(force=True) & (outcome.status <= DOUBTFUL)
    outcome.status[:], outcome.misfit[:] = np.where(is_optimal, OPTIMAL, DOUBTFUL), as_array(misfit)
    return outcome, step
