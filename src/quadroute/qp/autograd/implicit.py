"""Gradients through a solve whose matrix is sparse or an operator.

What such a matrix depends on is known only to autograd. So the KKT conditions are evaluated once more at the
solution, with autograd on, and the backward pass sends u and w into them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from quadroute.qp.outcome import Outcome
from quadroute.qp.plan import solve_adjoint, solve_on_tensors
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.matrices import Operator, as_matrix, as_tensor, grouped_product, work_device
from quadroute.qp.problem.settings import Settings


def solve_implicit(batch: Arguments, settings: Settings) -> Outcome[Tensor]:
    with torch.no_grad():
        outcome = solve_on_tensors(batch, settings)
    x, v, objective, *_ = outcome
    needs_grad = any(isinstance(value, Tensor) and value.requires_grad for value in batch)
    if torch.is_grad_enabled() and len(x) and (needs_grad or isinstance(batch.matrix, Operator)):
        slopes, slack, lagrangian = _conditions(batch, settings, x, v)
        objective = objective + (lagrangian - lagrangian.detach())
        x = _AtSolution.apply(slopes, slack, x, batch, settings)
    return outcome._replace(x=x, objective=objective)


def _conditions(batch: Arguments, settings: Settings, x: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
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


def _times(batch: Arguments, rows: Tensor, *, transposed: bool) -> Tensor:
    matrix = batch.matrix
    if isinstance(matrix, Operator):
        return (matrix.rmatvec if transposed and matrix.rmatvec else matrix.matvec)(rows)
    if not isinstance(matrix, Tensor):
        return _ConstantProduct.apply(rows, as_matrix(matrix, rows, work_device(rows)), transposed)
    if matrix.ndim == 2:
        matrix = matrix.to_sparse_coo()
        return torch.sparse.mm(matrix.t() if transposed else matrix, rows.T).T
    return grouped_product(rows, matrix if transposed else matrix.mT)


class _ConstantProduct(torch.autograd.Function):
    """A product with a SciPy matrix. Only Z'y needs a backward pass, since x is a constant here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Any, transposed: bool) -> Tensor:
        ctx.matrix = matrix
        product = matrix.transposed_times if transposed else matrix.times
        return product(as_tensor(rows, matrix.device)).to(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return ctx.matrix.times(as_tensor(grad, ctx.matrix.device)).to(grad), None, None


class _AtSolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, slopes: Tensor, slack: Tensor, x: Tensor, batch: Arguments, settings: Settings
    ) -> Tensor:
        ctx.problem = (batch, settings, x)
        return x.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        batch, settings, x = ctx.problem
        return (*solve_adjoint(batch, settings, x, grad), None, None, None)
