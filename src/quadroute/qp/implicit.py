"""Gradients through a solve whose matrix is sparse or an operator.

What such a matrix depends on is known only to autograd. So the KKT conditions are evaluated once more at the
solution, with autograd on, and the backward pass sends u and w into them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from quadroute.qp.adjoint import solve_adjoint
from quadroute.qp.matrices import Operator, as_matrix
from quadroute.qp.paths import solve_flat
from quadroute.qp.records import Batch, Outcome, Settings


def solve_implicit(batch: Batch, settings: Settings) -> Outcome:
    with torch.no_grad():
        outcome = solve_flat(batch, settings)
    x, v, objective, residual = (part.to(batch.vector.dtype) for part in outcome[:4])
    needs_grad = any(isinstance(value, Tensor) and value.requires_grad for value in batch)
    if torch.is_grad_enabled() and len(x) and (needs_grad or isinstance(batch.matrix, Operator)):
        slopes, slack, lagrangian = _conditions(batch, settings, x, v)
        objective = objective + (lagrangian - lagrangian.detach())
        x = _AtSolution.apply(slopes, slack, x, batch, settings)
    return Outcome(x, v, objective, residual, outcome.counts)


def _conditions(batch: Batch, settings: Settings, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """b - Ax - B'v, c - Bx and the Lagrangian, up to terms that no input's gradient depends on."""
    image = _times(batch, x, transposed=False)
    if settings.gram:
        slopes = _times(batch, batch.vector - image, transposed=True)
        lagrangian = ((0.5 * image - batch.vector) * image).sum(1)
    else:
        b = torch.where(x > 0, batch.vector, 0)
        slopes, lagrangian = b - image, ((0.5 * image - b) * x).sum(1)
    if batch.B is None:
        return slopes, x[:, :0], lagrangian
    B = batch.B.repeat_interleave(len(x) // len(batch.B), 0)
    slack = batch.c - (B * x[:, None]).sum(2)
    return slopes - (B * v[:, :, None]).sum(1), slack, lagrangian - (v * slack).sum(1).to(x.dtype)


def _times(batch: Batch, rows: Tensor, *, transposed: bool) -> Tensor:
    matrix = batch.matrix
    if isinstance(matrix, Operator):
        return (matrix.rmatvec if transposed and matrix.rmatvec else matrix.matvec)(rows)
    if not isinstance(matrix, Tensor):
        return _ConstantProduct.apply(rows, as_matrix(matrix, rows), transposed)
    if matrix.ndim == 2:
        matrix = matrix.to_sparse_coo()
        return torch.sparse.mm(matrix.t() if transposed else matrix, rows.T).T
    return (rows.reshape(len(matrix), -1, rows.shape[1]) @ (matrix if transposed else matrix.mT)).flatten(
        0, 1
    )


class _ConstantProduct(torch.autograd.Function):
    """A product with a SciPy matrix. Only Z'y needs a backward pass, since x is a constant here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Any, transposed: bool) -> Tensor:
        ctx.matrix = matrix
        return (matrix.transposed_times if transposed else matrix.times)(rows.detach().double()).to(
            rows.dtype
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return ctx.matrix.times(grad.double()).to(grad.dtype), None, None


class _AtSolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slopes: Tensor, slack: Tensor, x: Tensor, batch: Batch, settings: Settings
    ) -> Tensor:
        ctx.problem = (batch, settings, x)
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        batch, settings, x = ctx.problem
        return (*solve_adjoint(batch, settings, x, grad), None, None, None)
