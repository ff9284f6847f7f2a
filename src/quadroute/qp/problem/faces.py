"""Newton's step on one face of one problem, by Cholesky or by conjugate gradients."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.precision import FLAT, MARGIN
from quadroute.qp.problem.basis import Basis, choose_basis
from quadroute.qp.problem.matrices import as_tensor
from quadroute.qp.problem.quadratic import Quadratic

_MAX_HISTORY, _REFINEMENTS = 2048, 2


def loose_variables(basis: Basis, free: Tensor) -> Tensor:
    """The free variables that are not basic: the face's own coordinates."""
    return free[0].index_fill(0, basis.basics, False).nonzero()[:, 0]


def direction_lengths(problem: Quadratic, basis: Basis, loose: Tensor) -> Tensor:
    """The scaled length of each coordinate's direction, with the basic variables that follow it."""
    followers = basis.rows[:, loose] * problem.scale[0, basis.basics, None]
    return (problem.scale[0, loose].square() + followers.square().sum(0)).sqrt()


def _step(basis: Basis, loose: Tensor, values: Tensor, like: Tensor) -> Tensor:
    return basis.complete(torch.zeros_like(like).index_copy_(1, loose, values[None]))


class CholeskyFaces:
    """Factors the reduced matrix, and keeps the factor while refinement stays on the same face."""

    products = 0
    roughness = 1e-6  # a face is left once its own violations are under this share of the others'

    def __init__(self, problem: Quadratic, formed: np.ndarray | None = None) -> None:
        """`formed` is Z'Z, if that is at hand."""
        is_at_hand = problem.settings.gram and formed is not None
        self.problem, self.A = problem, (as_tensor(formed) if is_at_hand else problem.hessian.dense())[0]
        self.key, self.factor, self.singular = torch.empty(0, dtype=torch.long), torch.empty(0, 0), False

    def newton(
        self, basis: Basis, loose: Tensor, gradient: Tensor, accuracy: float, x: Tensor | None = None
    ) -> Tensor:
        lengths = direction_lengths(self.problem, basis, loose)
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

    @property
    def least_pivot(self) -> float:
        return 0.0 if self.singular else min(self.factor.diagonal().tolist(), default=0.0) ** 2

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
    """CG that keeps each direction conjugate to all earlier ones, on faces small enough to store them.

    Rounding costs plain CG its finite termination, and on an ill-conditioned face that is most of its steps.
    """

    least_pivot = None

    def __init__(
        self,
        problem: Quadratic,
        precondition: Callable[[Tensor], Tensor] | None = None,
        *,
        exact: bool = False,
    ) -> None:
        """Unless `exact`, a face is left early, which is quicker but can zigzag."""
        self.roughness, self.margin = (CholeskyFaces.roughness, 0.0) if exact else (0.2, MARGIN)
        self.problem, self.precondition, self.products = problem, precondition, 0

    def newton(
        self, basis: Basis, loose: Tensor, gradient: Tensor, accuracy: float, x: Tensor | None = None
    ) -> Tensor:
        """Cut the slopes by the factor `accuracy`, unless the step first takes `x` well past its bounds.

        A direction of negative curvature is returned as it is, for the caller to find.
        """
        lengths = direction_lengths(self.problem, basis, loose)
        residual = -basis.reduce(gradient)[0, loose] / lengths
        room = torch.inf if x is None else x[0, loose] * lengths
        values, target = torch.zeros_like(residual), accuracy * float(residual.norm())
        depth, limit = (len(loose), len(loose)) if len(loose) <= _MAX_HISTORY else (1, 10 * len(loose))
        directions, images = residual.new_empty(2, depth, len(loose))
        for k in range(limit):
            overshoot = float((values + room).clamp_(max=0).norm())
            if float(residual.norm()) <= max(target, self.margin * overshoot):
                break
            direction = self._precondition(residual, loose, lengths, gradient)
            for _ in range(min(k, depth, 2)):
                direction = direction - (images[:k] @ direction) @ directions[:k]
            step = _step(basis, loose, direction / lengths, gradient)
            image = basis.reduce(self.problem.hessian.times(step))[0, loose] / lengths
            self.products += 1
            curvature, slope, squared = (float(direction @ other) for other in (image, residual, direction))
            if curvature < -self.problem.slack * squared:
                return step if slope > 0 else -step
            if not curvature > FLAT / 10 * squared:
                values += direction * (slope / (FLAT / 10 * squared) if squared else 0.0)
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


def solve_on_face(faces: Faces, face: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """u and w with A u + B'w = g on the variables of `face`, B u = 0, and u zero elsewhere."""
    problem = faces.problem
    basis = choose_basis(replace(problem, allowed=face), face.double())
    u, gradient = torch.zeros_like(g), -g
    for _ in range(_REFINEMENTS):
        u += faces.newton(basis, loose_variables(basis, face), gradient, problem.settings.tol**0.6)
        gradient = problem.hessian.times(u) - g
    return u, basis.multipliers(gradient)
