"""A Lanczos estimate of the condition number. It is a monitor, and never sets a tolerance."""

import torch
from torch import Tensor

from quadroute.qp.precision import EPSILON
from quadroute.qp.problem.hessian import Hessian

# The smallest Ritz value converges slowly: ten steps can leave it fifty times too large.
_MAX_STEPS, _MIN_STEPS, _MAX_NUMBERS = 512, 32, 2**26


def estimate_condition(hessian: Hessian) -> Tensor:
    """The ratio of the extreme Ritz values of each matrix; infinite where it is singular to rounding."""
    count, size = hessian.matrix.count, hessian.size
    steps = min(size, _MAX_STEPS, max(_MIN_STEPS, _MAX_NUMBERS // max(count * size, 1)))
    vector = hessian.noise(1).expand(count, -1)
    basis, projected = vector.new_zeros(count, steps, size), vector.new_zeros(count, steps, steps)
    for k in range(steps):
        vector, _ = _orthogonalise(vector, basis[:, :k])
        basis[:, k] = vector / vector.norm(dim=1, keepdim=True)
        product = hessian.times(basis[:, k].contiguous())
        vector, projected[:, k, : k + 1] = _orthogonalise(product, basis[:, : k + 1])
        exhausted = vector.norm(dim=1, keepdim=True) <= 100 * EPSILON * product.norm(dim=1, keepdim=True)
        if exhausted.any():
            vector = torch.where(exhausted, hessian.noise(1, k + 1), vector)
    values = torch.linalg.eigvalsh(projected.nan_to_num())
    return torch.where(values[:, 0] > EPSILON * values[:, -1], values[:, -1] / values[:, 0], torch.inf)


def _orthogonalise(vector: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    overlap = vector[:, None] @ basis.mT
    return vector - (overlap @ basis)[:, 0], overlap[:, 0]
