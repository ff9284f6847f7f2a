"""Block principal pivoting with a fresh Cholesky factor for each face, for one large dense problem."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.qp.basis import choose_basis
from quadroute.qp.certificate import gradient_sizes
from quadroute.qp.faces import CholeskyFaces, loose_variables
from quadroute.qp.problem import Problem

_PATIENCE = 3


@dataclass(frozen=True)
class Pivoted:
    x: Tensor | None  # None if a face was singular or the exchanges ran out
    exchanges: int
    least_index_exchanges: int


def block_pivots(problem: Problem, faces: CholeskyFaces, free: Tensor, limit: int) -> Pivoted:
    """Exchange every variable of the wrong sign at once.

    That can cycle. When the number of wrong signs has set no new low for a few exchanges, only the one of
    least index is exchanged until it does, and Bland's rule cannot cycle (Judice and Pires's safeguard).
    """
    fewest, patience, least_index = problem.hessian.size + 1, _PATIENCE, 0
    for exchanges in range(limit + 1):
        x, wrong, free = _solve_face(problem, faces, free)
        count = int(wrong.sum())
        if faces.singular or not count:
            return Pivoted(None if faces.singular else x, exchanges, least_index)
        fewest, patience = (count, _PATIENCE) if count < fewest else (fewest, patience - 1)
        if patience < 0:
            wrong &= wrong.cumsum(1) == 1
            least_index += 1
        free = free ^ wrong
    return Pivoted(None, limit, least_index)


def _solve_face(problem: Problem, faces: CholeskyFaces, free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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
