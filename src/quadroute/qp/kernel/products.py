"""Form A and b for the kernel."""

from typing import Any

import numpy as np

from quadroute.qp.hessian import Hessian
from quadroute.qp.matrices import as_tensor
from quadroute.qp.records import Settings


def normal_equations(matrix: Any, vector: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """A dense stack of A, and b, from a dense stack or a `Matrix`."""
    if not isinstance(matrix, np.ndarray):
        A = Hessian(matrix, settings.gram, settings.ridge).dense().cpu().numpy()
        if settings.gram:
            vector = matrix.transposed_times(as_tensor(vector, matrix.device)).cpu().numpy()
        return np.ascontiguousarray(A), vector
    if not settings.gram:
        return matrix, vector
    stack, height, size = matrix.shape
    with np.errstate(all="ignore"):
        A = matrix.mT @ matrix
        b = (vector.reshape(stack, len(vector) // stack, height) @ matrix).reshape(len(vector), size)
    if settings.ridge:
        A.reshape(stack, -1)[:, :: size + 1] += settings.ridge
    return A, b
