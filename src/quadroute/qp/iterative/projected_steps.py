"""A few projected Barzilai-Borwein steps, which find most of the support at one product each."""

import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import NOT_CONVEX, NOT_FINITE, NOT_SYMMETRIC, OPTIMAL

_MAX_STEPS = 8


def project(problem: Quadratic, point: Tensor, weights: Tensor) -> Tensor:
    """The nearest point with x >= 0, and on the simplex if there is one; zero where `weights` is."""
    support = weights > 0
    if not problem.settings.simplex:
        return certificate.settle(problem, point * support)
    # Michelot's method: the support only shrinks, and no sort is needed.
    while True:
        level = ((point * support).sum(1, keepdim=True) - 1) / (weights * support).sum(1, keepdim=True)
        shifted = point - level * weights
        kept = support & (shifted > 0)
        if torch.equal(kept, support):
            break
        support = kept
    vertex = torch.where(weights > 0, point / weights, -torch.inf).argmax(1, keepdim=True)
    lost = ~support.any(1, keepdim=True)
    nearest = torch.where(support, shifted, 0).scatter_add_(1, vertex, lost.double())
    return certificate.settle(problem, nearest)


def inspect_pair(problem: Quadratic, x: Tensor, g: Tensor, y: Tensor, h: Tensor) -> Tensor:
    """What two points with fresh gradients show about A: all that can be known of an operator."""
    length = (x * problem.scale).norm(dim=1) + (y * problem.scale).norm(dim=1)
    noise = problem.slack * (length.square() + (problem.b.abs() * (x.abs() + y.abs())).sum(1))
    curvature = ((y - x) * (h - g)).sum(1)
    skew = (x * (h + problem.b) - y * (g + problem.b)).sum(1)
    status = torch.where(curvature < -noise, NOT_CONVEX, OPTIMAL)
    status.masked_fill_(skew.abs() > 100 * noise + 1e-4 * curvature.abs(), NOT_SYMMETRIC)
    return status.masked_fill_(~h.sum(1).isfinite() & (length < 1e100), NOT_FINITE).int()


def projected_steps(
    problem: Quadratic, x: Tensor, gradient: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Step while that changes the support. Returns x, its gradient, a status, and the products spent."""
    weights = weights * problem.allowed
    length = x.new_ones(len(x), 1)
    status, products = torch.zeros(2, len(x), dtype=torch.int32, device=x.device)
    # A start with some zeros already has a guess at the support.
    moving = ((x > 0) == problem.allowed).all(1) | ~x.any(1)
    for _ in range(_MAX_STEPS):
        target = project(problem, x - length * weights * gradient, weights)
        moving &= ((target > 0) != (x > 0)).any(1) & (status == OPTIMAL)
        rows = moving.nonzero()[:, 0]
        if not len(rows):
            break
        target = torch.where(moving[:, None], target, x)
        new_gradient = gradient.index_copy(0, rows, problem.take(rows).gradient(target[rows]))
        products += moving
        status = status.maximum(inspect_pair(problem, x, gradient, target, new_gradient))
        change = target - x
        curvature = (change * (new_gradient - gradient)).sum(1, keepdim=True)
        squared = torch.where(weights > 0, change.square() / weights, 0).sum(1, keepdim=True)
        length = torch.where(curvature > 1e-4 * squared, squared / curvature, length)
        x, gradient = target, new_gradient
    return x, gradient, status, products
