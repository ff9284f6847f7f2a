"""The direct path: the compiled kernel or LAPACK first, and descent for whatever they leave."""

import numpy as np
import torch

from quadroute.qp.block_pivots import block_pivots
from quadroute.qp.certificate import row_violation
from quadroute.qp.descent import Descent
from quadroute.qp.faces import CholeskyFaces
from quadroute.qp.feasibility import feasible_points
from quadroute.qp.kernel.batch import solve_batch
from quadroute.qp.kernel.products import normal_equations
from quadroute.qp.matrices import as_tensor
from quadroute.qp.problem import Problem, build_problem
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.status import INACCURATE, NOT_CONVEX, OPTIMAL

# The kernel frees one variable at a time, at the speed of the cache. LAPACK wins on larger supports.
_LARGE_SIZE, _LARGE_SUPPORT, _FEW_PROBLEMS = 512, 384, 4
_MAX_EXCHANGES = 40
_AIM = 1e-13


def solve_direct(batch: Batch, settings: Settings) -> Outcome:
    """`batch` holds float64 arrays, and a dense stack or a `Matrix`."""
    A, b = normal_equations(batch.matrix, batch.vector, settings)
    (count, size), start, unfit = b.shape, batch.start, None
    if batch.B is not None:
        start, unfit = feasible_points(batch.B, batch.c, b != -np.inf, start, settings.tol)
    has_full_rank = batch.matrix.shape[-2] >= size or settings.ridge > 0
    is_large = size >= _LARGE_SIZE and has_full_rank
    if is_large and count <= _FEW_PROBLEMS:
        outcome = Outcome.unsolved(count, size, settings.simplex if batch.B is None else batch.B.shape[1])
    else:
        support = _LARGE_SUPPORT if is_large else size
        outcome = solve_batch(A, b, batch.B, batch.c, start, settings, max_support=support)
    if np.count_nonzero(outcome.counts[0]) or (unfit is not None and unfit.any()):
        left = outcome.counts[0] == INACCURATE
        if unfit is not None:
            refused = (unfit != OPTIMAL) & (left | (outcome.counts[0] == OPTIMAL))
            outcome.fail(refused, unfit[refused])
            left &= ~refused
        for p in np.flatnonzero(left):
            one = batch.part(p, p + 1)._replace(start=None if start is None else start[p : p + 1])
            _finish(one, A[p // (count // len(A))], b[p : p + 1], settings, outcome, p, is_large)
    return outcome


def _finish(
    one: Batch, A: np.ndarray, b: np.ndarray, settings: Settings, outcome: Outcome, p: int, is_large: bool
) -> None:
    """Solve problem p, which the kernel did not try or could not certify."""
    problem, status, _ = build_problem(one, settings)
    dense = as_tensor(A) if settings.gram else problem.hessian.dense()[0]
    if status == OPTIMAL and is_large and not settings.gram and not _is_convex(problem, dense):
        status[0] = NOT_CONVEX
    if status != OPTIMAL:
        return outcome.fail(p, int(status))
    faces, pivots, products = CholeskyFaces(problem, dense), *map(int, outcome.counts[1:, p])
    x = outcome.x[p : p + 1]
    if is_large:
        budget = settings.pivot_limit(len(A)) - pivots
        pivoted = block_pivots(problem, faces, _first_face(problem, one), min(_MAX_EXCHANGES, budget))
        pivots, products = pivots + pivoted.exchanges, products + pivoted.exchanges + 1
        if pivoted.x is None:
            rest = settings._replace(max_pivots=budget - pivoted.exchanges)
            retry = solve_batch(A[None], b, one.B, one.c, one.start, rest, max_support=len(A))
            x, pivots = retry.x, pivots + int(retry.counts[1, 0])
        else:
            x = pivoted.x.numpy()
    point = _usable_point(problem, as_tensor(x), one)
    result = Descent(problem, faces, point, min(settings.tol, _AIM), pivots, products).run()
    return outcome.put([p], Outcome(*(part.numpy() for part in result.with_offset(problem.offset))))


def _is_convex(problem: Problem, A: torch.Tensor) -> bool:
    shifted = A.clone()
    shifted.diagonal().add_(problem.scale[0].square(), alpha=problem.slack)
    return not torch.linalg.cholesky_ex(shifted).info


def _first_face(problem: Problem, one: Batch) -> torch.Tensor:
    if one.start is not None and one.B is None:
        return (as_tensor(one.start) > 0) & problem.allowed
    return problem.allowed & ((problem.b > 0) | (problem.B.shape[1] > 0))


def _usable_point(problem: Problem, x: torch.Tensor, one: Batch) -> torch.Tensor:
    """Go on from where the fast method stopped, unless it left the feasible set."""
    x = x.clamp(min=0)
    if one.B is None:
        # Descent puts a simplex's sum right by itself.
        x = x.nan_to_num(posinf=0.0)
        return x / x.sum().clamp(min=1.0) if problem.settings.simplex else x
    return x if row_violation(problem, x) <= 1e-12 else as_tensor(one.start)
