"""Preconditioned conjugate gradients for one linear system, on tensors of any shape."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.qp.status import SolveError


@dataclass(frozen=True)
class CGResult:
    """The last iterate, the products spent, and the residual's norm over the right-hand side's."""

    x: Tensor
    matvecs: int
    residual: float


def _dot(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())


def conjugate_gradient(
    matvec: Callable[[Tensor], Tensor],
    rhs: Tensor,
    *,
    preconditioner: Callable[[Tensor], Tensor] | None = None,
    start: Tensor | None = None,
    max_steps: int = 1000,
    tol: float = 1e-10,
) -> CGResult:
    """Solve `matvec(x) = rhs`, where the whole tensor is one unknown and `matvec` is positive definite.

    `preconditioner` applies an approximate inverse. Running out of steps is not an error, because a few
    steps are often all that is wanted; `residual` says how far they got.
    """
    x = torch.zeros_like(rhs) if start is None else start.clone()
    residual = rhs.clone() if start is None else rhs - matvec(x)
    matvecs = int(start is not None)
    size = float(rhs.norm()) or 1.0
    direction, previous = torch.zeros_like(rhs), 1.0
    for _ in range(max_steps):
        if float(residual.norm()) <= tol * size:
            break
        scaled = residual if preconditioner is None else preconditioner(residual)
        energy = _dot(residual, scaled)
        if energy == 0:
            break
        direction.mul_(energy / previous).add_(scaled)
        product = matvec(direction)
        matvecs += 1
        curvature = _dot(direction, product)
        if not curvature > 0:
            raise SolveError(f"CG met curvature {curvature:.3g}; the matrix must be positive definite")
        x.add_(direction, alpha=energy / curvature)
        residual.sub_(product, alpha=energy / curvature)
        previous = energy
    return CGResult(x, matvecs, float(residual.norm()) / size)
