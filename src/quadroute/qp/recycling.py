"""Warm starts that use the products of an earlier solve with the same A again.

Products with vectors that lie on the start's face give A on their span, so the minimum over that span costs
nothing. Each new product widens the span. This only proposes a point: its gradient is then computed afresh.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.precision import MARGIN
from quadroute.qp.preconditioners import Projector
from quadroute.qp.problem import Problem
from quadroute.qp.projected_steps import project

_MAX_PAIRS, _MAX_NUMBERS = 64, 2**21
# A direction that the vectors span more weakly than this would magnify the rounding in their products.
_DOUBLE_SPAN, _SINGLE_SPAN = 1e-4, 1e-1


@dataclass
class Memory:
    """The latest products of one problem's solve. Each pair is (2, n): a vector, and A times it."""

    matrix: Any  # as the caller gave it
    form: tuple[bool, float]  # gram and ridge, which make A from it
    size: int
    pairs: deque[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.pairs = deque(maxlen=min(_MAX_PAIRS, _MAX_NUMBERS // (2 * self.size)))

    def inherit(self, earlier: "Memory | None") -> None:
        if earlier is not None and earlier.matrix is self.matrix and earlier.form == self.form:
            self.pairs.extend(earlier.pairs)


def recycle(
    problem: Problem, x: Tensor, pairs: list[Tensor], projector: Projector
) -> tuple[Tensor, Tensor, int]:
    """From a feasible x, a better point on its face, a fresh gradient there, and the products spent."""
    span = _span_on_face(problem, x, pairs)
    if span is None:
        return x, problem.gradient(x), 1
    known = span.shape[1]
    point, gradient = _minimum(problem, span)
    while span.shape[1] < min(int(x.count_nonzero()), _MAX_PAIRS):
        v = projector.multipliers(gradient)
        if _is_done(problem, x > 0, point, gradient, v):
            break
        span = _widen(problem, span, projector.apply(gradient + problem.columns_times(v)))
        point, gradient = _minimum(problem, span)
    point, products = _feasible(problem, point, x, projector), span.shape[1] - known + 1
    gradient = problem.gradient(point)
    if _still_holds(problem, span[:, :known], point, gradient):
        return point, gradient, products
    problem.hessian.forget()
    return x, problem.gradient(x), products + 1


def _span_on_face(problem: Problem, x: Tensor, pairs: list[Tensor]) -> Tensor | None:
    """(2, k, n): vectors on the face that are orthonormal once scaled, and their products."""
    stack = torch.stack(pairs, 1).to(x.device)
    lengths = (stack[0] * problem.scale).norm(dim=1)
    usable = ~(stack[0] * (x == 0)).any(1) & (lengths > 0) & stack.sum((0, 2)).isfinite()
    if not usable.any():
        return None
    stack = stack[:, usable] / lengths[usable, None]
    scaled = stack[0] * problem.scale
    values, mixing = torch.linalg.eigh(scaled @ scaled.T)
    strong = values > (_SINGLE_SPAN if problem.settings.single else _DOUBLE_SPAN) ** 2
    return (mixing[:, strong] / values[strong].sqrt()).T @ stack


def _minimum(problem: Problem, span: Tensor) -> tuple[Tensor, Tensor]:
    """The lowest point of the span that has Bx = c, whatever its signs, and its gradient."""
    vectors, images = span
    rows = problem.B[0] @ vectors.T
    lengths = rows.norm(dim=1, keepdim=True).clamp(min=1e-300)
    rows = rows / lengths
    system = torch.block_diag(vectors @ images.T, rows.new_zeros(len(rows), len(rows)))
    system[len(vectors) :, : len(vectors)] = rows
    right = torch.cat([vectors @ problem.b.T, problem.c.T / lengths])
    # The lower triangle is all that is read. A singular face or a redundant row makes the system singular.
    weights = (torch.linalg.pinv(system.nan_to_num(), rtol=1e-13, hermitian=True) @ right)[: len(vectors)].T
    return weights @ vectors, weights @ images - problem.b


def _is_done(problem: Problem, free: Tensor, x: Tensor, gradient: Tensor, v: Tensor) -> bool:
    """Whether the face is solved, or the margin rule says that it is the wrong one."""
    reduced = gradient + problem.columns_times(v)
    limit = 0.5 * problem.settings.tol * certificate.gradient_sizes(problem, x, gradient, v, strict=True)
    slopes = reduced / problem.scale
    wrong = torch.where(free, x * problem.scale, slopes * problem.allowed).clamp_(max=0)
    return not ((reduced.abs() * free > limit).any() and wrong.norm() <= MARGIN * (slopes * free).norm())


def _widen(problem: Problem, span: Tensor, direction: Tensor) -> Tensor:
    for _ in range(2):
        direction = direction - (direction * problem.scale.square()) @ span[0].T @ span[0]
    direction = (direction / (direction * problem.scale).norm()).nan_to_num_(0.0, 0.0, 0.0)
    return torch.cat([span, torch.stack([direction, problem.hessian.times(direction)])], 1)


def _feasible(problem: Problem, point: Tensor, start: Tensor, projector: Projector) -> Tensor:
    """A feasible point near `point`, or failing that `start`."""
    if problem.is_projectable:
        point = project(problem, point, (start > 0) / problem.scale.square())
    else:
        point = certificate.settle(problem, projector.restore(problem, point))
    is_sound = point.isfinite().all() and certificate.row_violation(problem, point) <= problem.settings.tol
    return point if is_sound else start


def _still_holds(problem: Problem, span: Tensor, x: Tensor, gradient: Tensor) -> bool:
    """A may have been changed in place. If not, v'(Ax) from the fresh product equals (Av)'x from the old."""
    vectors, images = span
    error = (vectors @ (gradient + problem.b).T - images @ x.T).abs().max()
    size = (x * problem.scale).norm() + (vectors.abs() @ problem.b.abs().T).max()
    return bool(error <= problem.settings.tol * size)
