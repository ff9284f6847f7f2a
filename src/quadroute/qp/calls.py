"""The two public calls."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.gradients import solve_tensors
from quadroute.qp.inputs import Options, check_limits, check_settings, convert, flatten
from quadroute.qp.paths import picks_direct, solve_flat
from quadroute.qp.records import Batch, Outcome, Settings
from quadroute.qp.recycling import Memory
from quadroute.qp.small_tensors import as_arrays, as_tensors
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
    need not be feasible, or an earlier `Solution`, whose products CG uses again if A is the same object.
    `preconditioner` is for CG: "auto", "jacobi", None, or an approximate inverse of A.
    The answer has `residual <= tol`, or `SolveError` is raised; with `check=False`, `status` says which.
    """
    options = Options(simplex, False, 0.0, method, tol, max_pivots, preconditioner, check)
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
    options = Options(simplex, True, ridge, method, tol, max_pivots, preconditioner, check)
    return _run(Z, y, B, c, start, options)


def _run(matrix: Any, vector: Any, B: Any, c: Any, start: Any, options: Options) -> Solution:
    check_limits(matrix, B, options.method)
    start, earlier = (start.x, start._memory) if isinstance(start, Solution) else (start, None)
    values = (matrix, vector, B, c, start)
    # A preconditioner of the caller's own expects tensors.
    may_copy = isinstance(vector, Tensor) and isinstance(options.preconditioner, str)
    copies = as_arrays(values) if may_copy else None
    arrays, single = convert(*(copies or values))
    settings = check_settings(options, single, has_rows=B is not None)
    batch, shape = flatten(arrays, settings.gram, with_sum=options.simplex and B is not None)
    if not (shape or picks_direct(batch, settings.method) or torch.compiler.is_compiling()):
        batch = batch._replace(memory=Memory(matrix, (settings.gram, settings.ridge), batch.matrix.shape[-1]))
        batch.memory.inherit(earlier)
    parts = _unflatten(_solve_batch(batch, settings), shape)
    x, objective, residual, multipliers, counts = as_tensors(parts, single) if copies else parts
    return Solution(x, objective, residual, multipliers, counts, batch.matrix, settings, batch.memory)


def _solve_batch(batch: Batch, settings: Settings) -> Outcome:
    if isinstance(batch.vector, Tensor):
        return solve_tensors(batch, settings)
    outcome = solve_flat(batch, settings)
    if settings.single:
        return Outcome(outcome.x.astype(np.float32), outcome.multipliers.astype(np.float32), *outcome[2:])
    return outcome


def _unflatten(outcome: Outcome, shape: tuple[int, ...]) -> tuple[Any, ...]:
    x, multipliers, objective, residual, counts = outcome
    if not shape:
        return x[0], objective[0], residual[0], multipliers[0], counts[:, 0]
    x, multipliers = x.reshape(*shape, x.shape[1]), multipliers.reshape(*shape, multipliers.shape[1])
    return x, objective.reshape(shape), residual.reshape(shape), multipliers, counts.reshape(3, *shape)
