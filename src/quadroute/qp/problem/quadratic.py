"""A `Problem` as the methods that are written in torch see it: checked, with its linear term and scales."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quadroute.qp.precision import ASYMMETRY, LARGE_OFFSET
from quadroute.qp.problem.hessian import Hessian
from quadroute.qp.problem.matrices import as_tensor
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.settings import Settings
from quadroute.qp.status import INFEASIBLE, NOT_CONVEX, NOT_FINITE, NOT_SYMMETRIC, OPTIMAL


@dataclass(frozen=True)
class Quadratic:
    """Every tensor has one row for each problem. Bounds alone are a B with no rows."""

    hessian: Hessian
    settings: Settings
    rounding: float
    b: Tensor  # less `offset`, and zero where not allowed
    y: Tensor | None
    allowed: Tensor  # False where b was -inf
    offset: Tensor  # (count, 1)
    scale: Tensor  # square root of A's diagonal
    own: Tensor  # the size of each variable's own terms, but for x; the certificate says more
    B: Tensor
    c: Tensor
    start: Tensor  # nonnegative and finite, and zero if there is none
    fault: Tensor  # a status: what is wrong with the input, or OPTIMAL

    @staticmethod
    def of(problem: Problem) -> "Quadratic":
        hessian, settings, device = problem.hessian, problem.settings, problem.hessian.matrix.device
        diagonal, scale = hessian.diagonal, scale_of(hessian.diagonal)
        skew = torch.zeros_like(scale[:, 0])
        if not settings.gram:
            matrix, skew = hessian.matrix.symmetrised(1 / scale)
            hessian = Hessian(matrix, False, 0.0)
        vector = as_tensor(problem.vector, device)
        diagonal, scale, skew = (_for_each(part, len(vector)) for part in (diagonal, scale, skew))
        b = hessian.matrix.transposed_times(vector) if settings.gram else vector
        allowed = (b != -torch.inf) | settings.gram
        offset = _offset(b, diagonal) if settings.simplex else b.new_zeros(len(b), 1)
        b = torch.where(allowed, b - offset, 0)
        B, c = _equalities(problem, b)
        fault = torch.full((len(b),), OPTIMAL, dtype=torch.int32, device=device)
        for code, found in (
            (INFEASIBLE, ~allowed.any(1) & settings.simplex),
            (NOT_CONVEX, diagonal.amin(1) < -_slack(settings, b.shape[1]) * diagonal.amax(1).abs()),
            (NOT_SYMMETRIC, skew > ASYMMETRY),
            (NOT_FINITE, ~(b.sum(1) + diagonal.sum(1) + skew + B.sum((1, 2)) + c.sum(1)).isfinite()),
        ):
            fault.masked_fill_(found, code)
        start = torch.zeros_like(b) if problem.start is None else as_tensor(problem.start, device)
        start = start.nan_to_num(posinf=0.0).clamp_(min=0) * allowed
        y = vector if settings.gram else None
        own = torch.full_like(offset, torch.inf) if settings.gram else _at_least_smallest(b / scale)
        return Quadratic(
            hessian, settings, problem.rounding, b, y, allowed, offset, scale, own, B, c, start, fault
        )

    def gradient(self, x: Tensor) -> Tensor:
        """Ax - b. For a close fit it is taken from Zx - y, which keeps the digits that Z'Z loses."""
        if self.y is None:
            return self.hessian.times(x) - self.b
        image = self.hessian.matrix.times(x)
        # Far from y, rounding Zx - y would swamp Zx, and the gradient would not be linear in x.
        close = self.y.norm(dim=1, keepdim=True) <= 4 * image.norm(dim=1, keepdim=True)
        return self.hessian.pull_back(image - self.y * close, x) + torch.where(close, self.offset, -self.b)

    def take(self, problems: Tensor) -> "Quadratic":
        """The problems with these indices, which rise."""
        if len(problems) == len(self.b):
            return self
        tensors: dict[str, Any] = {
            name: value[problems] for name, value in vars(self).items() if isinstance(value, Tensor)
        }
        return replace(self, hessian=self.hessian.take(problems, len(self.b)), **tensors)

    @property
    def is_projectable(self) -> bool:
        """Whether the nearest feasible point is cheap to find: there is no B but the simplex's."""
        return self.settings.simplex or not self.B.shape[1]

    @property
    def slack(self) -> float:
        """Negative curvature that rounding can explain, for a direction of unit scaled length."""
        return _slack(self.settings, self.hessian.size)

    def rows_times(self, x: Tensor) -> Tensor:
        return (self.B * x[:, None]).sum(2)

    def columns_times(self, v: Tensor) -> Tensor:
        return (self.B * v[:, :, None]).sum(1)


def scale_of(diagonal: Tensor) -> Tensor:
    """The square root. A variable with a zero diagonal borrows the smallest scale of the others."""
    return _at_least_smallest(diagonal).nan_to_num(torch.nan, posinf=1.0).sqrt()


def _at_least_smallest(values: Tensor) -> Tensor:
    """Absolute values, with each row's smallest positive one for its zeros; infinite if it has none."""
    sizes = values.abs()
    return sizes.maximum(torch.where(sizes > 0, sizes, torch.inf).amin(1, keepdim=True))


def _slack(settings: Settings, size: int) -> float:
    return settings.slack * min(size, 2048)


def _for_each(stack: Tensor, count: int) -> Tensor:
    """A row for each problem, from one for each matrix."""
    return stack[:, None].expand(-1, count // len(stack), *stack.shape[1:]).flatten(0, 1)


def _offset(b: Tensor, diagonal: Tensor) -> Tensor:
    vertex = (b - 0.5 * diagonal).argmax(1, keepdim=True)
    offset = b.gather(1, vertex).nan_to_num(neginf=0.0)
    return torch.where(offset.abs() > LARGE_OFFSET * diagonal.gather(1, vertex), offset, 0)


def _equalities(problem: Problem, b: Tensor) -> tuple[Tensor, Tensor]:
    count, size, rows = problem.shape
    if problem.B is None:
        return b.new_ones(()).expand(count, rows, size), b.new_ones(count, rows)
    return _for_each(as_tensor(problem.B, b.device), count), as_tensor(problem.c, b.device)
