"""Approximate inverses of A for CG, and their restriction to a face."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.problem.matrices import Operator, as_matrix, as_tensor, is_implicit
from quadroute.qp.problem.quadratic import Quadratic

# Under this spread of scales Jacobi gains little, and it can scatter eigenvalues that were clustered.
_UNEVEN = 2.0

Inverse = Callable[[Tensor], Tensor] | None


def user_inverse(given: Any, size: int, like: Any, device: torch.device) -> Inverse:
    """From a matrix, an operator, or a function from rows (k, n) to rows, in the caller's kind of array."""
    if isinstance(given, str):
        return None
    if callable(given) and not is_implicit(given):
        if isinstance(like, Tensor):
            return as_matrix(Operator(given, (size, size)), like, device).times
        on_arrays = Operator(lambda rows: as_tensor(given(rows.numpy())), (size, size))
        return as_matrix(on_arrays, as_tensor(like[:0]), device).times
    if tuple(np.shape(given)) != (size, size):
        raise ValueError(f"preconditioner must have shape {(size, size)}, got {tuple(np.shape(given))}")
    if not is_implicit(given):
        given = given[None] if isinstance(given, Tensor) else np.asarray(given)[None]
    return as_matrix(given, like, device).times


def diagonal_weights(problem: Quadratic) -> Tensor:
    """Jacobi's 1 / diagonal, or one constant of that size for each problem."""
    choice, scale = problem.settings.preconditioner, problem.scale
    weights = scale.square().reciprocal_()
    if not isinstance(choice, str) or choice == "jacobi":
        return weights
    # On the simplex no variable moves alone, so the smallest scale is never felt.
    rank = min(1 + problem.settings.simplex, scale.shape[1])
    least = scale.topk(rank, largest=False).values[:, -1:]
    uneven = (scale.amax(1, keepdim=True) > _UNEVEN * least) & (choice == "auto")
    return torch.where(uneven, weights, 1 / scale.square().mean(1, keepdim=True))


@dataclass
class Projector:
    """The preconditioner M on each problem's free set, confined to the null space of B."""

    inverse: Inverse
    weights: Tensor  # zero off the face
    lifted: Tensor  # (count, m, n): (B M B')^+ B M

    @staticmethod
    def build(problem: Quadratic, inverse: Inverse, weights: Tensor, free: Tensor) -> "Projector":
        projector = Projector(inverse, free.double() if inverse else weights * free, problem.B)
        if rows := problem.B.shape[1]:
            images = torch.stack([projector.apply(problem.B[:, row]) for row in range(rows)], 1)
            projector.lifted = _solve_rows(images @ problem.B.mT, images)
        return projector

    def apply(self, rows: Tensor) -> Tensor:
        return self.weights * (self.inverse(self.weights * rows) if self.inverse else rows)

    def multipliers(self, gradient: Tensor) -> Tensor:
        return -(self.lifted * gradient[:, None]).sum(2)

    def restore(self, problem: Quadratic, x: Tensor) -> Tensor:
        """The nearest point of the face's plane Bx = c."""
        return x + (self.lifted * (problem.c - problem.rows_times(x))[:, :, None]).sum(1)


def _solve_rows(matrix: Tensor, rows: Tensor) -> Tensor:
    """A pseudo-inverse, since rows of B may repeat, vanish, or become dependent on a face."""
    diagonal = matrix.diagonal(dim1=1, dim2=2)[:, :, None]
    if matrix.shape[1] == 1:
        return torch.where(diagonal > 0, rows / diagonal, 0)
    unit = torch.where(diagonal > 0, diagonal.rsqrt(), 0)
    inverse = torch.linalg.pinv((unit * matrix * unit.mT).nan_to_num(), rtol=1e-13, hermitian=True)
    return unit * (inverse @ (unit * rows))
