"""A checked batch of problems in float64 tensors, for the paths that are written in torch."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quadroute.qp.hessian import Hessian
from quadroute.qp.matrices import as_matrix, as_tensor
from quadroute.qp.precision import ASYMMETRY, DOUBLE_SLACK, LARGE_OFFSET, SINGLE_SLACK
from quadroute.qp.records import Batch, Settings
from quadroute.qp.status import INFEASIBLE, NOT_CONVEX, NOT_FINITE, NOT_SYMMETRIC, OPTIMAL


@dataclass(frozen=True)
class Problem:
    """Every tensor has one row for each problem. Bounds alone are a B with no rows."""

    hessian: Hessian
    settings: Settings
    b: Tensor  # less `offset`, and zero where not allowed
    y: Tensor | None
    allowed: Tensor  # False where b was -inf
    offset: Tensor  # (count, 1)
    scale: Tensor  # square root of A's diagonal
    B: Tensor
    c: Tensor

    def gradient(self, x: Tensor) -> Tensor:
        """Ax - b. For a close fit it is taken from Zx - y, which keeps the digits that Z'Z loses."""
        if self.y is None:
            return self.hessian.times(x) - self.b
        image = self.hessian.matrix.times(x)
        # Far from y, rounding Zx - y would swamp Zx, and the gradient would not be linear in x.
        close = self.y.norm(dim=1, keepdim=True) <= 4 * image.norm(dim=1, keepdim=True)
        gradient = self.hessian.pull_back(image - self.y * close, x) + torch.where(
            close, self.offset, -self.b
        )
        self.hessian.remember(x, gradient + self.b)
        return gradient

    def take(self, problems: Tensor) -> "Problem":
        """The problems with these indices, which rise."""
        if len(problems) == len(self.b):
            return self
        tensors: dict[str, Any] = {
            name: value[problems] for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, hessian=self.hessian.take(problems), **tensors)

    def one(self, index: int) -> "Problem":
        return self.take(torch.tensor([index], device=self.b.device))

    @property
    def is_projectable(self) -> bool:
        """Whether the nearest feasible point is cheap to find: there is no B but the simplex's."""
        return self.settings.simplex or not self.B.shape[1]

    @property
    def slack(self) -> float:
        """Negative curvature that rounding can explain, for a direction of unit scaled length."""
        return (SINGLE_SLACK if self.settings.single else DOUBLE_SLACK) * min(self.hessian.size, 2048)

    def rows_times(self, x: Tensor) -> Tensor:
        return (self.B * x[:, None]).sum(2)

    def columns_times(self, v: Tensor) -> Tensor:
        return (self.B * v[:, :, None]).sum(1)


def build_problem(
    batch: Batch, settings: Settings, diagonal: Tensor | None = None
) -> tuple[Problem, Tensor, int]:
    """The problems, a status for each, and the products spent. The matrix is shared, or one for each."""
    hessian = Hessian(as_matrix(batch.matrix, batch.vector), settings.gram, settings.ridge)
    vector = as_tensor(batch.vector, hessian.matrix.device)
    diagonal, products = hessian.diagonal() if diagonal is None else (diagonal, 0)
    scale = scale_of(diagonal)
    skew = torch.zeros_like(scale[:, 0])
    if not settings.gram:
        matrix, skew = hessian.matrix.symmetrised(1 / scale)
        hessian = replace(hessian, matrix=matrix)
    b = hessian.matrix.transposed_times(vector) if settings.gram else vector
    allowed = (b != -torch.inf) | settings.gram
    offset = _offset(b, diagonal) if settings.simplex else b.new_zeros(len(b), 1)
    b = torch.where(allowed, b - offset, 0)
    B, c = _equalities(batch, b, settings.simplex)
    y = vector if settings.gram else None
    problem = Problem(hessian, settings, b, y, allowed, offset, scale.expand_as(b), B, c)
    status = torch.full((len(b),), OPTIMAL, dtype=torch.int32, device=b.device)
    for code, found in (
        (INFEASIBLE, ~allowed.any(1) & settings.simplex),
        (NOT_CONVEX, diagonal.amin(1) < -problem.slack * diagonal.amax(1).abs()),
        (NOT_SYMMETRIC, skew > ASYMMETRY),
        (NOT_FINITE, ~(b.sum(1) + diagonal.sum(1) + skew + B.sum((1, 2)) + c.sum(1)).isfinite()),
    ):
        status.masked_fill_(found, code)
    return problem, status, products + settings.gram


def scale_of(diagonal: Tensor) -> Tensor:
    """The square root. A variable with a zero diagonal borrows the smallest scale of the others."""
    sizes = diagonal.abs()
    least = torch.where(sizes > 0, sizes, torch.inf).amin(1, keepdim=True).nan_to_num(posinf=1.0)
    return sizes.maximum(least).sqrt()


def _offset(b: Tensor, diagonal: Tensor) -> Tensor:
    vertex = (b - 0.5 * diagonal).argmax(1, keepdim=True)
    offset = b.gather(1, vertex).nan_to_num(neginf=0.0)
    return torch.where(offset.abs() > LARGE_OFFSET * diagonal.expand_as(b).gather(1, vertex), offset, 0)


def _equalities(batch: Batch, b: Tensor, simplex: bool) -> tuple[Tensor, Tensor]:
    count, size = b.shape
    if batch.B is None:
        return b.new_ones(()).expand(count, int(simplex), size), b.new_ones(count, int(simplex))
    return as_tensor(batch.B, b.device).expand(count, -1, -1), as_tensor(batch.c, b.device)
