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
_CPU_NUMBERS, _GPU_NUMBERS = 2**17, 2**24
_MIN_PART = 32

Inverse = Callable[[Tensor], Tensor] | None


def solve_matrix_free(batch: Batch, settings: Settings) -> Outcome:
    count, size = len(batch.vector), batch.matrix.shape[-1]
    inverse = user_inverse(settings.preconditioner, size, batch.vector)
    if not batch.is_dense or len(batch.matrix) == 1:
        batch = batch._replace(matrix=as_matrix(batch.matrix, batch.vector))
    on_gpu = isinstance(batch.vector, Tensor) and batch.vector.is_cuda
    step = max(_MIN_PART, (_GPU_NUMBERS if on_gpu else _CPU_NUMBERS) // size)
    parts = [
        _solve_part(batch.part(p, min(p + step, count)), settings, inverse) for p in range(0, count, step)
    ]
    *reals, counts = zip(*parts, strict=True)
    return Outcome._make([*map(torch.cat, reals), torch.cat(counts, dim=1)])


def _solve_part(batch: Batch, settings: Settings, inverse: Inverse) -> Outcome:
    problem, status, products = build_problem(batch, settings)
    if batch.memory is not None and batch.memory.pairs.maxlen:
        problem = replace(problem, hessian=replace(problem.hessian, log=batch.memory.pairs))
    x, unfit = _first_points(problem, batch)
    status = torch.where(status == OPTIMAL, unfit, status)
    outcome = Outcome.unsolved(len(x), x.shape[1], problem.B.shape[1]).on(x.device)
    rows = (status == OPTIMAL).nonzero()[:, 0]
    if len(rows):
        outcome.put(rows, _solve_sound(problem.take(rows), x[rows], inverse))
    outcome.fail(status != OPTIMAL, status[status != OPTIMAL])
    outcome.counts[2] += products
    return outcome.with_offset(problem.offset)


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


def _solve_sound(problem: Problem, x: Tensor, inverse: Inverse) -> Outcome:
    weights, settings = diagonal_weights(problem), problem.settings
    point, gradient, products = _first_gradient(problem, x, weights, inverse)
    status, steps = torch.zeros(2, len(x), dtype=torch.int32, device=x.device)
    if problem.is_projectable and settings.max_pivots != 0:
        point, gradient, status, steps = projected_steps(problem, point, gradient, weights)
    outcome = exchange_faces(problem, point, gradient, weights, inverse)
    outcome.counts[2] += products + steps
    outcome.counts[0] = torch.where(status == OPTIMAL, outcome.counts[0], status)
    for p in (outcome.counts[0] == INACCURATE).nonzero()[:, 0].tolist():
        # Zero is feasible without equalities, and a start that is far too large would look like a ray too.
        first = x[p : p + 1] * bool(problem.B.shape[1])
        outcome.put([p], _finish(problem.one(p), outcome.x[p : p + 1], first, outcome.counts[:, p], inverse))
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


def _finish(problem: Problem, last: Tensor, first: Tensor, counts: Tensor, inverse: Inverse) -> Outcome:
    """Descend from the last point, then from the first, and then with exact face solves."""
    aim = problem.settings.tol / (4 if problem.settings.single else 2)

    def descend(x: Tensor, counts: Tensor, *, exact: bool = False) -> Outcome:
        faces = ConjugateFaces(problem, inverse, exact=exact)
        return Descent(problem, faces, x, aim, *counts.flatten()[1:].tolist()).run()

    result = descend(last, counts)
    # On singular faces CG can drift to a huge x, which then looks like a ray or cannot be refined.
    if int(result.counts[0]) in (INACCURATE, UNBOUNDED):
        result = descend(first, result.counts)
    return descend(first, result.counts, exact=True) if int(result.counts[0]) == INACCURATE else result
