"""The two public calls."""

from typing import Any

import numpy as np
import torch

from quadroute.qp.gradients import solve_tensors
from quadroute.qp.inputs import check_settings, convert, flatten
from quadroute.qp.paths import solve_flat
from quadroute.qp.solution import Solution


def solve(
    A: Any,
    b: Any,
    *,
    simplex: bool = False,
    B: Any = None,
    c: Any = None,
    start: Any = None,
    method: str = "auto",
    tol: float | None = None,
    max_pivots: int | None = None,
    preconditioner: Any = "auto",
    check: bool = True,
) -> Solution:
    """Minimise 1/2 x'Ax - b'x over x >= 0, with sum(x) = 1 if `simplex` and Bx = c if they are given.

    A is positive semidefinite: dense, sparse, a SciPy `LinearOperator` or an `Operator`. Leading axes are a
    batch and broadcast. An entry of b at -inf fixes that variable at zero. NumPy in gives NumPy out; torch
    in gives torch out, with gradients.

    `method` is "direct" (compiled factorisations), "cg" (products only) or "auto". `start` is a guess, which
    need not be feasible. `preconditioner` is for CG: "auto", "jacobi", None, or an approximate inverse of A.
    The answer has `residual <= tol`, or `SolveError` is raised; with `check=False`, `status` says which.
    """
    options = (simplex, False, 0.0, method, tol, max_pivots, preconditioner, check)
    return _run(A, b, B, c, start, options)


def nnls(
    Z: Any,
    y: Any,
    *,
    ridge: float = 0.0,
    simplex: bool = False,
    B: Any = None,
    c: Any = None,
    start: Any = None,
    method: str = "auto",
    tol: float | None = None,
    max_pivots: int | None = None,
    preconditioner: Any = "auto",
    check: bool = True,
) -> Solution:
    """Minimise 1/2 |Zx - y|^2 + ridge/2 |x|^2 over x >= 0: `solve` with A = Z'Z + ridge * I and b = Z'y.

    Z is (..., N, n) and y is (..., N). As in `solve`, `objective` is 1/2 x'Ax - b'x, without 1/2 |y|^2.
    """
    options = (simplex, True, ridge, method, tol, max_pivots, preconditioner, check)
    return _run(Z, y, B, c, start, options)


def _run(matrix: Any, vector: Any, B: Any, c: Any, start: Any, options: tuple[Any, ...]) -> Solution:
    arrays, single = convert(matrix, vector, B, c, start)
    settings = check_settings(single, B is not None, *options)
    batch, shape = flatten(arrays, settings.gram, with_sum=options[0] and B is not None)
    if isinstance(batch.vector, torch.Tensor):
        x, multipliers, objective, residual, counts = solve_tensors(batch, settings)
    else:
        x, multipliers, objective, residual, counts = solve_flat(batch, settings)
        if single:
            x, multipliers = x.astype(np.float32), multipliers.astype(np.float32)
    if not shape:
        return Solution(x[0], objective[0], residual[0], multipliers[0], counts[:, 0], batch.matrix, settings)
    x, multipliers = x.reshape(*shape, x.shape[1]), multipliers.reshape(*shape, multipliers.shape[1])
    objective, residual, counts = objective.reshape(shape), residual.reshape(shape), counts.reshape(3, *shape)
    return Solution(x, objective, residual, multipliers, counts, batch.matrix, settings)
