"""The CG path: projected steps and active-set CG for the batch, and descent for whatever they leave."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.descent import Descent
from quadroute.qp.exchanges import exchange_faces
from quadroute.qp.faces import ConjugateFaces
from quadroute.qp.feasibility import feasible_points
from quadroute.qp.matrices import as_matrix, as_tensor
from quadroute.qp.preconditioners import Projector, diagonal_weights, user_inverse
from quadroute.qp.problem import Problem, build_problem
from quadroute.qp.projected_steps import projected_steps
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.recycling import recycle
from quadroute.qp.status import INACCURATE, OPTIMAL, UNBOUNDED

# A batch is solved in parts whose vectors stay in cache, so time and memory grow no faster than the batch.
_PART_NUMBERS = {"cpu": 2**17, "cuda": 2**24}
_MIN_PART = 32

Inverse = Callable[[Tensor], Tensor] | None


def solve_matrix_free(batch: Batch, settings: Settings) -> Outcome:
    count, size = len(batch.vector), batch.matrix.shape[-1]
    inverse = user_inverse(settings.preconditioner, size, batch.vector)
    if len(batch.matrix.shape) == 2 or len(batch.matrix) == 1:
        batch = batch._replace(matrix=as_matrix(batch.matrix, batch.vector))
    device = batch.vector.device.type if isinstance(batch.vector, Tensor) else "cpu"
    step = max(_MIN_PART, _PART_NUMBERS.get(device, 2**17) // size)
    parts = [
        _solve_part(batch.part(p, min(p + step, count)), settings, inverse) for p in range(0, count, step)
    ]
    columns = list(zip(*parts, strict=True))
    return Outcome(*(torch.cat(column, dim=int(place == 4)) for place, column in enumerate(columns)))


def _solve_part(batch: Batch, settings: Settings, inverse: Inverse) -> Outcome:
    problem, status, products = build_problem(batch, settings)
    if batch.memory is not None and batch.memory.pairs.maxlen:
        problem = replace(problem, hessian=replace(problem.hessian, log=batch.memory.pairs))
    x, unfit = _first_points(problem, batch)
    status = torch.where(status == OPTIMAL, unfit, status)
    outcome = Outcome.unsolved(len(x), x.shape[1], problem.B.shape[1]).on(x.device)
    rows = (status == OPTIMAL).nonzero()[:, 0]
    if len(rows):
        sound = problem if len(rows) == len(x) else problem.take(rows)
        outcome.put(rows, _solve_sound(sound, x[rows], batch.start is not None, inverse))
    outcome.fail(status != OPTIMAL, status[status != OPTIMAL])
    outcome.counts[2] += products
    return outcome.with_offset(problem.offset) if settings.simplex else outcome


def _first_points(problem: Problem, batch: Batch) -> tuple[Tensor, Tensor]:
    """A feasible point for each problem, near `start` if there is one, and a status."""
    x = torch.zeros_like(problem.b) if batch.start is None else as_tensor(batch.start, problem.b.device)
    x = x.nan_to_num(posinf=0.0).clamp_(min=0) * problem.allowed
    status = torch.zeros(len(x), dtype=torch.int32, device=x.device)
    if batch.B is not None:
        B, c, allowed, start = (t.cpu().numpy() for t in (as_tensor(batch.B), problem.c, problem.allowed, x))
        found = feasible_points(B, c, allowed, None if batch.start is None else start, problem.settings.tol)
        x, status = (torch.as_tensor(part, device=x.device) for part in found)
    elif problem.settings.simplex:
        x = torch.where(x.any(1, keepdim=True), x, diagonal_weights(problem) * problem.allowed)
    return certificate.settle(problem, x), status


def _solve_sound(problem: Problem, x: Tensor, is_warm: bool, inverse: Inverse) -> Outcome:
    weights, settings = diagonal_weights(problem), problem.settings
    point, gradient, products = _first_gradient(problem, x, weights, inverse)
    status = torch.zeros(len(x), dtype=torch.int32, device=x.device)
    if not is_warm and (settings.simplex or not problem.B.shape[1]) and settings.max_pivots != 0:
        point, gradient, status, steps = projected_steps(problem, x, gradient, weights)
        products += steps
    outcome = exchange_faces(problem, point, gradient, weights, inverse)
    outcome.counts[2] += products
    outcome.counts[0] = torch.where(status == OPTIMAL, outcome.counts[0], status)
    for p in (outcome.counts[0] == INACCURATE).nonzero()[:, 0].tolist():
        result = _descend(problem.one(p), outcome.x[p : p + 1], outcome.counts[:, p], inverse)
        # On singular faces CG can drift to a huge x, which then looks like a ray or cannot be refined.
        if int(result.counts[0]) in (INACCURATE, UNBOUNDED):
            result = _descend(problem.one(p), x[p : p + 1], result.counts[:, 0], inverse)
        if int(result.counts[0]) == INACCURATE:
            result = _descend(problem.one(p), x[p : p + 1], result.counts[:, 0], inverse, exact=True)
        outcome.put([p], result)
    return outcome


def _first_gradient(
    problem: Problem, x: Tensor, weights: Tensor, inverse: Inverse
) -> tuple[Tensor, Tensor, int]:
    """x or a better point, its gradient, and the products spent."""
    if not x.any():
        return x, -problem.b, 0
    if problem.hessian.log:
        return recycle(
            problem, x, list(problem.hessian.log), Projector.build(problem, inverse, weights, x > 0)
        )
    return x, problem.gradient(x), 1


def _descend(
    problem: Problem, x: Tensor, counts: Tensor, inverse: Inverse, *, exact: bool = False
) -> Outcome:
    _, pivots, products = counts.tolist()
    aim = problem.settings.tol / (4 if problem.settings.single else 2)
    return Descent(problem, ConjugateFaces(problem, inverse, exact=exact), x, aim, pivots, products).run()
