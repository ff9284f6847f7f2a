"""The KKT certificate. No path returns "optimal" on any other evidence.

Each variable's violation is divided by the largest term of its own gradient: |b|, the terms of B'v, or Ax
after scaling to a unit diagonal. A huge entry of b elsewhere therefore cannot excuse it.
"""

import torch
from torch import Tensor

from quadroute.qp.precision import DOUBLE_FLOOR, FLAT, SINGLE_FLOOR, STRICT_FLOOR
from quadroute.qp.problem import Problem

_TINY = 1e-300


def gradient_sizes(
    problem: Problem, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False
) -> Tensor:
    """What each variable's violation is measured against. `strict` allows less for rounding."""
    floor = STRICT_FLOOR if strict else SINGLE_FLOOR if problem.settings.single else DOUBLE_FLOOR
    product = (gradient + problem.b).div_(problem.scale).abs_().amax(1, keepdim=True)
    rounding = (x * problem.scale).amax(1, keepdim=True) * floor
    sizes = (problem.scale * product.maximum(rounding)).clamp_(min=_TINY).maximum(problem.b.abs())
    if problem.settings.simplex:
        return sizes.maximum(v.abs())
    return sizes.maximum((problem.B * v[:, :, None]).abs_().sum(1)) if v.shape[1] else sizes


def violations(problem: Problem, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False) -> Tensor:
    """For each variable, how far its reduced gradient is from zero, or where x is zero from nonnegative."""
    reduced = gradient + problem.columns_times(v)
    wrong = torch.where(x > 0, reduced.abs(), -reduced).clamp_(min=0) * problem.allowed
    return wrong / gradient_sizes(problem, x, gradient, v, strict=strict)


def row_violation(problem: Problem, x: Tensor) -> Tensor:
    """The largest error in Bx = c, over the size of its row's terms."""
    terms = problem.B * x[:, None]
    errors = (terms.sum(2) - problem.c).abs() / terms.abs().sum(2).maximum(problem.c.abs()).clamp(min=_TINY)
    return errors.amax(1) if errors.shape[1] else x.new_zeros(len(x))


def objective(problem: Problem, x: Tensor, gradient: Tensor) -> Tensor:
    return 0.5 * (x * (gradient - problem.b)).sum(1)


def is_ray(problem: Problem, x: Tensor, gradient: Tensor) -> Tensor:
    """Whether x >= 0 itself proves that there is no minimum: Ax and Bx vanish beside it, and b'x > 0."""
    if problem.settings.simplex or problem.settings.gram:
        return torch.zeros(len(x), dtype=torch.bool, device=x.device)
    flat = (x * (gradient + problem.b)).sum(1) <= FLAT * (x * problem.scale).square().sum(1)
    gains = (x * problem.b).sum(1) > 1e-12 * (x * problem.b.abs()).sum(1)
    weights = problem.B.abs().amax(2) * x.amax(1, keepdim=True)
    return flat & gains & (problem.c.abs() <= 1e-9 * weights).all(1)


def residual(problem: Problem, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False) -> Tensor:
    """The largest relative KKT violation of x, whose `gradient` must have been computed afresh."""
    worst = violations(problem, x, gradient, v, strict=strict).amax(1).maximum(row_violation(problem, x))
    hopeless = worst.isnan() | (x < 0).any(1) | is_ray(problem, x, gradient)
    return worst.masked_fill_(hopeless, torch.inf)


def settle(problem: Problem, x: Tensor) -> Tensor:
    """x as the caller will get it, so that what is certified is what is returned."""
    x = x.clamp(min=0)
    if problem.settings.simplex:
        x /= x.sum(1, keepdim=True)
    return x.float().double() if problem.settings.single else x
