"""The direct path: the compiled kernel or LAPACK first, and descent for whatever they leave."""

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.block_pivots import block_pivots
from quadroute.qp.certificate import row_violation
from quadroute.qp.descent import Descent
from quadroute.qp.dual import dual_start
from quadroute.qp.faces import CholeskyFaces
from quadroute.qp.feasibility import feasible_points
from quadroute.qp.hessian import Hessian
from quadroute.qp.kernel.batch import solve_batch
from quadroute.qp.kernel.products import normal_equations
from quadroute.qp.matrices import CPU, as_matrix, as_tensor
from quadroute.qp.precision import LEAST_SQUARE
from quadroute.qp.problem import Problem, build_problem
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.status import INACCURATE, NOT_CONVEX, OPTIMAL

# The kernel frees one variable at a time, at the speed of the cache. LAPACK wins on larger supports.
LARGE_SIZE, _LARGE_SUPPORT, _FEW_PROBLEMS = 1025, 384, 4
# Z'Z has the square of Z's condition number. From this size up, refining against Z costs little beside it.
_REFINED_SIZE, _MAX_GROWTH = 256, 1e4
_MAX_EXCHANGES = 40
_AIM = 1e-13


def solve_direct(batch: Batch, settings: Settings) -> Outcome:
    """`batch` holds float64 arrays, and a dense stack or a `Matrix`."""
    A, b = normal_equations(batch.matrix, batch.vector, settings)
    if settings.gram and A.diagonal(0, 1, 2).min() < LEAST_SQUARE:
        hessian = Hessian(as_matrix(batch.matrix, batch.vector), True, settings.ridge)
        diagonal = torch.from_numpy(A).diagonal(0, 1, 2)
        diagonal.copy_(hessian.without_underflow(diagonal.to(hessian.matrix.device)))
    unfit = None
    if batch.B is not None:
        start, unfit = feasible_points(batch.B, batch.c, b != -np.inf, batch.start, settings.tol)
        batch = batch._replace(start=start)
    outcome = _try_kernel(batch, A, b, settings)
    if unfit is not None:
        refused = (unfit != OPTIMAL) & (outcome.counts[0] <= INACCURATE)
        outcome.fail(refused, unfit[refused])
    if np.count_nonzero(outcome.counts[0]):
        left = (outcome.counts[0] == INACCURATE) & (unfit is None or unfit == OPTIMAL)
        for p in np.flatnonzero(left).tolist():
            rest = _finish(batch.part(p, p + 1), A[p // (len(b) // len(A))], b[p], settings, outcome, p)
            outcome.put([p], rest)
    return outcome


def _is_large(batch: Batch, settings: Settings) -> bool:
    """Whether LAPACK is the tool. A wide Z has singular faces, which block pivots cannot cross."""
    height, size = batch.matrix.shape[-2:]
    return size >= LARGE_SIZE and (height >= size or settings.ridge > 0)


def _try_kernel(batch: Batch, A: np.ndarray, b: np.ndarray, settings: Settings) -> Outcome:
    (count, size), is_large = b.shape, _is_large(batch, settings)
    if is_large and count <= _FEW_PROBLEMS:
        return Outcome.unsolved(count, size, settings.simplex if batch.B is None else batch.B.shape[1])
    dual = dual_start(A, b, settings) if count > _FEW_PROBLEMS and batch.B is None else None
    is_refined = settings.gram and size >= _REFINED_SIZE and count <= _FEW_PROBLEMS
    limits = (_LARGE_SUPPORT if is_large else size, _MAX_GROWTH if is_refined else np.inf)
    outcome = solve_batch(A, b, batch.B, batch.c, batch.start if dual is None else dual[0], settings, *limits)
    if dual is not None:
        outcome.counts[1] += dual[1]
    return outcome


def _finish(one: Batch, A: np.ndarray, b: np.ndarray, settings: Settings, tried: Outcome, p: int) -> Outcome:
    """Solve problem p, which the kernel did not try or could not certify."""
    # A matrix whose products run on a GPU cannot take part in work on the host.
    on_host = isinstance(one.matrix, np.ndarray) or one.matrix.device == CPU
    if not (settings.gram and on_host):
        one, settings = one._replace(matrix=A[None], vector=b[None]), settings._replace(gram=False)
    problem, status, _ = build_problem(one, settings, as_tensor(A.diagonal())[None])
    faces = CholeskyFaces(problem, as_tensor(A) if settings.gram else problem.hessian.dense()[0])
    x, (pivots, products) = tried.x[p : p + 1], map(int, tried.counts[1:, p])
    if status == OPTIMAL and _is_large(one, settings):
        if settings.gram or _is_convex(problem, faces.A):
            x, more = _pivot_in_blocks(one, b, faces, settings.pivot_limit(len(A)) - pivots)
            pivots, products = pivots + more, products + more + 1
        else:
            status[0] = NOT_CONVEX
    if status != OPTIMAL:
        return Outcome.unsolved(1, len(A), problem.B.shape[1], int(status))
    point, aim = _usable_point(problem, as_tensor(x), one), min(settings.tol, _AIM)
    result = Descent(problem, faces, point, aim, pivots, products, polish=settings.gram).run()
    return result.with_offset(problem.offset).map(lambda part: part.numpy())


def _is_convex(problem: Problem, A: Tensor) -> bool:
    shifted = A.clone()
    shifted.diagonal().add_(problem.scale[0].square(), alpha=problem.slack)
    return not torch.linalg.cholesky_ex(shifted).info


def _pivot_in_blocks(one: Batch, b: np.ndarray, faces: CholeskyFaces, budget: int) -> tuple[np.ndarray, int]:
    """A point and the pivots spent. Where block pivots fail, the kernel takes over at any support."""
    pivoted = block_pivots(faces.problem, faces, _first_face(faces.problem, one), min(_MAX_EXCHANGES, budget))
    if pivoted.x is not None:
        return pivoted.x.numpy(), pivoted.exchanges
    rest = faces.problem.settings._replace(max_pivots=budget - pivoted.exchanges)
    retry = solve_batch(faces.A.numpy()[None], b[None], one.B, one.c, one.start, rest)
    return retry.x, pivoted.exchanges + int(retry.counts[1, 0])


def _first_face(problem: Problem, one: Batch) -> Tensor:
    if one.start is not None and (one.B is None or np.count_nonzero(one.start) > one.B.shape[1]):
        return (as_tensor(one.start) > 0) & problem.allowed
    # A small first face is cheap to factor, and keeps later ones near the size of a sparse answer.
    promise = (problem.b / problem.scale).masked_fill(~problem.allowed, -torch.inf)
    return promise > promise.quantile(0.875, interpolation="higher")


def _usable_point(problem: Problem, x: Tensor, one: Batch) -> Tensor:
    """Go on from where the fast method stopped, unless it left the feasible set."""
    x = x.clamp(min=0)
    if one.B is not None:
        return x if row_violation(problem, x) <= 1e-12 else as_tensor(one.start)
    x = x.nan_to_num(posinf=0.0)
    # Descent makes up a simplex's sum by itself.
    return x / x.sum().clamp(min=1.0) if problem.settings.simplex else x
