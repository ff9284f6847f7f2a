"""Newton's step on one face of one problem, by Cholesky or by conjugate gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from quadroute.qp.basis import Basis
from quadroute.qp.precision import FLAT
from quadroute.qp.problem import Problem

_HISTORY_NUMBERS = 2**23


def loose_variables(basis: Basis, free: Tensor) -> Tensor:
    """The free variables that are not basic: the face's own coordinates."""
    return free[0].index_fill(0, basis.basics, False).nonzero()[:, 0]


def _lengths(problem: Problem, basis: Basis, loose: Tensor) -> Tensor:
    """The scaled length of each coordinate's direction, with the basic variables that follow it."""
    followers = basis.rows[:, loose] * problem.scale[0, basis.basics, None]
    return (problem.scale[0, loose].square() + followers.square().sum(0)).sqrt()


def _step(basis: Basis, loose: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return basis.complete(torch.zeros_like(like).index_copy_(1, loose, values[None]))


class CholeskyFaces:
    """Factors the reduced matrix, and keeps the factor while refinement stays on the same face."""

    products = 0

    def __init__(self, problem: Problem, A: Tensor) -> None:
        self.problem, self.A = problem, A
        self.key, self.factor, self.singular = A.new_empty(0, dtype=torch.long), A.new_empty(0, 0), False

    def newton(self, basis: Basis, loose: Tensor, gradient: Tensor, accuracy: float) -> Tensor:
        lengths = _lengths(self.problem, basis, loose)
        key = torch.cat([basis.basics, loose])
        if not torch.equal(key, self.key):
            self.key = key
            self._factorise(self._reduced(basis, loose).mul_(1 / lengths).mul_(1 / lengths[:, None]))
        slopes = (basis.reduce(gradient)[0, loose] / lengths)[:, None]
        half = torch.linalg.solve_triangular(self.factor, slopes, upper=False)
        values = torch.linalg.solve_triangular(self.factor.T, half, upper=True)[:, 0]
        return _step(basis, loose, -values / lengths, gradient)

    def _reduced(self, basis: Basis, loose: Tensor) -> Tensor:
        matrix = self.A.index_select(0, loose).gather(1, loose.expand(len(loose), -1))
        if len(basis.basics):
            rows, across = basis.rows[:, loose], self.A[basis.basics]
            coupling = across[:, loose] - 0.5 * across[:, basis.basics] @ rows
            matrix.addmm_(rows.T, coupling, alpha=-1).addmm_(coupling.T, rows, alpha=-1)
        return matrix

    def _factorise(self, matrix: Tensor) -> None:
        """A singular face gets the least shift that works, so the step runs far along its null space."""
        self.singular, shift = False, FLAT / 10
        while True:
            self.factor, failed = torch.linalg.cholesky_ex(matrix)
            if (not failed and bool((self.factor.diagonal().square() > FLAT / 20).all())) or shift > 1:
                return
            matrix.diagonal().add_(shift)
            self.singular, shift = True, 10 * shift


class ConjugateFaces:
    """CG that keeps each direction conjugate to all earlier ones, as far as memory allows.

    Rounding costs plain CG its finite termination, and on an ill-conditioned face that is most of its steps.
    """

    def __init__(self, problem: Problem, precondition: Callable[[Tensor], Tensor] | None = None) -> None:
        self.problem, self.precondition, self.products = problem, precondition, 0

    def newton(self, basis: Basis, loose: Tensor, gradient: Tensor, accuracy: float) -> Tensor:
        """Cut the slopes by the factor `accuracy`, or return a direction with no positive curvature."""
        lengths = _lengths(self.problem, basis, loose)
        residual = -basis.reduce(gradient)[0, loose] / lengths
        values, target = torch.zeros_like(residual), accuracy * float(residual.norm())
        depth = max(1, min(len(loose), _HISTORY_NUMBERS // max(len(loose), 1)))
        # A partial history gains little over the last direction alone.
        depth = depth if depth >= min(len(loose), 256) else 1
        directions, images = residual.new_empty(2, depth, len(loose))
        for k in range(len(loose) if depth == len(loose) else 10 * len(loose)):
            if float(residual.norm()) <= target:
                break
            direction = self._precondition(residual, loose, lengths, gradient)
            for _ in range(2 if k else 0):
                direction = direction - (images[:k] @ direction) @ directions[:k]
            step = _step(basis, loose, direction / lengths, gradient)
            image = basis.reduce(self.problem.hessian.times(step))[0, loose] / lengths
            self.products += 1
            curvature, slope = float(direction @ image), float(direction @ residual)
            flat = FLAT / 10 * float(direction @ direction)
            if not curvature > flat:
                if curvature < -self.problem.slack * flat / (FLAT / 10):
                    return step if slope > 0 else -step
                values += direction * (slope / flat if flat else 0.0)
                break
            values += direction * (slope / curvature)
            residual = residual - image * (slope / curvature)
            directions[k % depth], images[k % depth] = direction, image / curvature
        return _step(basis, loose, values / lengths, gradient)

    def _precondition(self, residual: Tensor, loose: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
        if self.precondition is None:
            return residual
        full = torch.zeros_like(like).index_copy_(1, loose, (residual * lengths)[None])
        return self.precondition(full)[0, loose] * lengths


Faces = CholeskyFaces | ConjugateFaces
