"""The CG method: a few projected steps, and then CG with block exchanges, for a whole batch at once."""

import numpy as np
import torch

from quadroute.qp import certificate
from quadroute.qp.iterative.exchanges import exchange_faces
from quadroute.qp.iterative.preconditioners import Inverse, diagonal_weights
from quadroute.qp.iterative.projected_steps import projected_steps
from quadroute.qp.outcome import Outcome, record
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import OPTIMAL


def solve_by_cg(problem: Problem, inverse: Inverse, aim: float, budget: float) -> Outcome[np.ndarray]:
    """Stops at a residual of `aim`, or after about `budget` products. With B, the start must be feasible."""
    quadratic = Quadratic.of(problem)
    outcome = problem.unsolved(quadratic.fault.numpy(force=True))
    if len(sound := (quadratic.fault == OPTIMAL).nonzero()[:, 0]):
        record(outcome, sound.numpy(force=True), _solve_sound(quadratic.take(sound), inverse, aim, budget))
    outcome.matvecs[:] += problem.hessian.probes + problem.settings.gram
    return outcome


def _solve_sound(problem: Quadratic, inverse: Inverse, aim: float, budget: float) -> Outcome[np.ndarray]:
    x, weights = problem.start, diagonal_weights(problem)
    if problem.settings.simplex:
        x = certificate.settle(problem, torch.where(x.any(1, keepdim=True), x, weights * problem.allowed))
    gradient, products = (problem.gradient(x), 1) if x.any() else (-problem.b, 0)
    status, steps = torch.zeros(2, len(x), dtype=torch.int32, device=x.device)
    if problem.is_projectable and problem.settings.max_pivots != 0:
        x, gradient, status, steps = projected_steps(problem, x, gradient, weights)
    reached = exchange_faces(problem, x, gradient, weights, inverse, aim, budget)
    outcome = certificate.conclude(problem, reached.x, reached.gradient, reached.v, pivot=None)
    status = torch.where(status == OPTIMAL, reached.status, status)
    return outcome._replace(
        pivots=reached.pivots.numpy(force=True),
        matvecs=(reached.products + steps + products).numpy(force=True),
        status=np.maximum(outcome.status, status.numpy(force=True)),
    )
