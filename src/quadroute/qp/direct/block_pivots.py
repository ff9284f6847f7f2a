"""Block principal pivoting with a fresh Cholesky factor for each face, for one large dense problem."""

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.certificate import gradient_sizes
from quadroute.qp.direct.normal_equations import normal_equations
from quadroute.qp.iterative.descent import Descent
from quadroute.qp.outcome import Outcome
from quadroute.qp.problem.basis import choose_basis
from quadroute.qp.problem.faces import CholeskyFaces, loose_variables
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import NOT_CONVEX

_PATIENCE, _MAX_EXCHANGES = 3, 40


def solve_by_block_pivots(problem: Problem) -> Outcome[np.ndarray]:
    """Descent then corrects the last face with the factor in hand, and certifies it."""
    A = normal_equations(problem).A
    quadratic = Quadratic.of(problem)
    if quadratic.fault:
        return problem.unsolved(int(quadratic.fault))
    faces = CholeskyFaces(quadratic, A)
    if not (problem.settings.gram or _is_convex(quadratic, faces.A)):
        return problem.unsolved(NOT_CONVEX)
    limit = min(_MAX_EXCHANGES, problem.settings.pivot_limit(len(faces.A)))
    x, exchanges = block_pivots(faces, _first_face(quadratic), limit)
    outcome = problem.unsolved() if x is None else Descent(faces, x.clamp(min=0)).run()
    outcome.pivots[0] += exchanges
    outcome.matvecs[0] += exchanges + 1
    return outcome


def _is_convex(problem: Quadratic, A: Tensor) -> bool:
    shifted = A.clone()
    shifted.diagonal().add_(problem.scale[0].square(), alpha=problem.slack)
    return not torch.linalg.cholesky_ex(shifted).info


def _first_face(problem: Quadratic) -> Tensor:
    """The start's, unless it is a mere vertex of Bx = c."""
    if problem.start.count_nonzero() > problem.B.shape[1]:
        return problem.start > 0
    # A small first face is cheap to factor, and keeps later ones near the size of a sparse answer.
    promise = (problem.b / problem.scale).masked_fill(~problem.allowed, -torch.inf)
    return promise > promise.quantile(0.875, interpolation="higher")


def block_pivots(faces: CholeskyFaces, free: Tensor, limit: int) -> tuple[Tensor | None, int]:
    """Exchange every variable of the wrong sign at once. Returns x, or None on failure, and the exchanges.

    That can cycle. When the number of wrong signs has set no new low for a few exchanges, only the one of
    least index is exchanged until it does, and Bland's rule cannot cycle (Judice and Pires's safeguard).
    """
    fewest, patience = len(faces.A) + 1, _PATIENCE
    for exchanges in range(limit + 1):
        x, wrong, free = _solve_face(faces.problem, faces, free)
        count = int(wrong.sum())
        if faces.singular or not count:
            return None if faces.singular else x, exchanges
        fewest, patience = (count, _PATIENCE) if count < fewest else (fewest, patience - 1)
        if patience < 0:
            wrong &= wrong.cumsum(1) == 1
        free = free ^ wrong
    return None, limit


def _solve_face(problem: Quadratic, faces: CholeskyFaces, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The minimiser with no sign constraints, its wrong signs, and the face with any basics it needed."""
    basis = choose_basis(problem, free.double())
    free = free.index_fill(1, basis.basics, True)
    x = basis.restore(problem, torch.zeros_like(problem.b))
    gradient = x[:, basis.basics] @ faces.A[basis.basics] - problem.b
    x = x + faces.newton(basis, loose_variables(basis, free), gradient, 0.0)
    gradient = x @ faces.A - problem.b
    noise = 1e-13 * gradient_sizes(problem, x.abs(), gradient, basis.multipliers(gradient))
    negative = x * problem.scale < -1e-13 * (x * problem.scale).max()
    return x, torch.where(free, negative, problem.allowed & (basis.reduce(gradient) < -noise)), free
