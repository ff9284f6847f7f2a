"""The evidence on which an answer is "optimal". The kernels have their own copies of these measures.

First the KKT conditions must hold to `tol`. Each variable's violation is divided by the largest term of its
gradient: |b|, the terms of B'v, or Ax. The terms of Ax can cancel, so its largest entry, after scaling to a
unit diagonal, stands in for them; but never for more than `reach` times the variable's own b or x. A huge
entry elsewhere therefore cannot excuse it.

For least squares that is not enough, since Z'Z hides any direction that Z shortens by 1e8. There `is_sure`
must hold too, or the answer is DOUBTFUL and goes on to a method that works on Z itself.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.outcome import Outcome
from quadroute.qp.precision import EPSILON, FLAT, KNOWN_MISFIT, LEAST_SHARE, STRICT_FLOOR, VISIBLE_MISFIT
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import DOUBTFUL, OPTIMAL, STALLED

_TINY = 1e-300
# Up to this size a check against Z is cheap. Beyond it, CG's answers are judged by a guess at the curvature.
CHECKED_SIZE = 512


def is_sure(misfit: Any, size: Any, error: Any, closest: Any, pivot: Any, rounding: float) -> Any:
    """Whether no feasible point has a misfit lower by `rounding * size`. For numbers or tensors.

    All is in scaled variables. `size` is |y| + |x|, `error` the largest KKT violation, `closest` the least
    gradient of a bound variable, and `pivot` the least pivot on the face. The objective can fall by at most
    the error times the distance moved. If every bound variable is clear of the error, x stays on its face,
    and the fall is the error squared over the curvature, taken to be a hundredth of the pivot.
    """
    error, allowed = error + EPSILON * size, rounding * size * misfit
    is_clear = (closest > 0) & (closest * closest * pivot >= 16 * error * error)
    is_near = (error * size <= allowed) | (is_clear & (100 * error * error <= allowed * pivot))
    return is_near & (misfit >= VISIBLE_MISFIT * size)


def gradient_sizes(
    problem: Quadratic, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False
) -> Tensor:
    """What each variable's violation is measured against. `strict` allows less for rounding."""
    precision, scaled = problem.settings.precision, x * problem.scale
    product = (gradient + problem.b).div_(problem.scale).abs_().amax(1, keepdim=True)
    shared = product.maximum(scaled.amax(1, keepdim=True) * (STRICT_FLOOR if strict else precision.floor))
    if not problem.settings.gram:
        shared = scaled.maximum(problem.own).mul_(precision.reach).clamp_(LEAST_SHARE * shared, shared)
    sizes = (problem.scale * shared).clamp_(min=_TINY).maximum(problem.b.abs())
    if problem.settings.simplex:
        return sizes.maximum(v.abs())
    return sizes.maximum((problem.B * v[:, :, None]).abs_().sum(1)) if v.shape[1] else sizes


def violations(problem: Quadratic, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False) -> Tensor:
    """For each variable, how far its reduced gradient is from zero, or where x is zero from nonnegative."""
    reduced = gradient + problem.columns_times(v)
    wrong = torch.where(x > 0, reduced.abs(), -reduced).clamp_(min=0) * problem.allowed
    return wrong / gradient_sizes(problem, x, gradient, v, strict=strict)


def row_violation(problem: Quadratic, x: Tensor) -> Tensor:
    """The largest error in Bx = c, over the size of its row's terms."""
    terms = problem.B * x[:, None]
    errors = (terms.sum(2) - problem.c).abs() / terms.abs().sum(2).maximum(problem.c.abs()).clamp(min=_TINY)
    return errors.amax(1) if errors.shape[1] else x.new_zeros(len(x))


def objective(problem: Quadratic, x: Tensor, gradient: Tensor) -> Tensor:
    return 0.5 * (x * (gradient - problem.b)).sum(1)


def is_ray(problem: Quadratic, x: Tensor, gradient: Tensor) -> Tensor:
    """Whether x >= 0 itself proves that there is no minimum: Ax and Bx vanish beside it, and b'x > 0."""
    if problem.settings.simplex or problem.settings.gram:
        return torch.zeros(len(x), dtype=torch.bool, device=x.device)
    flat = (x * (gradient + problem.b)).sum(1) <= FLAT * (x * problem.scale).square().sum(1)
    gains = (x * problem.b).sum(1) > 1e-12 * (x * problem.b.abs()).sum(1)
    weights = problem.B.abs().amax(2) * x.amax(1, keepdim=True)
    return flat & gains & (problem.c.abs() <= 1e-9 * weights).all(1)


def residual(problem: Quadratic, x: Tensor, gradient: Tensor, v: Tensor, *, strict: bool = False) -> Tensor:
    """The largest relative KKT violation of x, whose `gradient` must have been computed afresh."""
    worst = violations(problem, x, gradient, v, strict=strict).amax(1).maximum(row_violation(problem, x))
    hopeless = worst.isnan() | (x < 0).any(1) | is_ray(problem, x, gradient)
    return worst.masked_fill_(hopeless, torch.inf)


def settle(problem: Quadratic, x: Tensor) -> Tensor:
    """x without the last steps' rounding: no negative entry, and on the simplex a sum of one."""
    x = x.clamp(min=0)
    return x / x.sum(1, keepdim=True) if problem.settings.simplex else x


def conclude(
    problem: Quadratic, x: Tensor, gradient: Tensor, v: Tensor, pivot: float | None = 0.0
) -> Outcome[np.ndarray]:
    """Judge x, with a fresh `gradient`. `pivot` is the least in its face's factor, or None from CG."""
    worst = residual(problem, x, gradient, v)
    value = objective(problem, x, gradient) - problem.offset[:, 0]
    misfit, sure = torch.full_like(value, torch.nan), torch.ones_like(value, dtype=torch.bool)
    if problem.y is not None:
        length = problem.y.norm(dim=1)
        size, total = length + (x * problem.scale).norm(dim=1), (length.square() + 2 * value).sqrt()
        slopes = (gradient + problem.columns_times(v)) / problem.scale
        error = torch.where(x > 0, slopes.abs(), -slopes).amax(1).clamp(min=0)
        closest = torch.where(x > 0, torch.inf, slopes).amin(1).clamp(max=1e150)
        least: Any = pivot or 0.0
        if pivot is None and problem.hessian.size > CHECKED_SIZE:
            # Directions that Z shortens by much more than misfit / size are taken to be absent.
            least, closest = (total / size).square(), closest * size / total
        sure = is_sure(total, size, error, closest, least, problem.rounding)
        misfit = (total.square() - problem.settings.ridge * x.square().sum(1)).sqrt()
        misfit.masked_fill_(misfit < KNOWN_MISFIT * size, torch.nan)
    status = torch.where(worst <= problem.settings.tol, torch.where(sure, OPTIMAL, DOUBTFUL), STALLED).int()
    pivots, matvecs, method = status.new_zeros(3, len(x))
    parts = (x, v + problem.offset, value, worst, misfit, pivots, matvecs, status, method)
    return Outcome._make(part.contiguous().numpy(force=True) for part in parts)
