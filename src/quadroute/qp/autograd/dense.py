"""Solves on tensors, with gradients by implicit differentiation on the support.

Near a solution the support stays put, so x solves a linear system in A, b, B and c. One solve with that
system's matrix, for u and w, gives every gradient; nothing is differentiated through the pivots.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quadroute._compat import in_forward_mode
from quadroute.qp import plan
from quadroute.qp.autograd.implicit import solve_implicit
from quadroute.qp.outcome import Outcome, empty_tensors
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.matrices import Operator, grouped_product
from quadroute.qp.problem.settings import Settings
from quadroute.runtime.operators import register_operator


def solve_tensors(arguments: Arguments, settings: Settings) -> Outcome[Tensor]:
    """Dense problems are one operator to torch.compile. A Python function cannot be passed to one."""
    if in_forward_mode() and any(map(_may_have_tangent, arguments)):
        # A custom operator would pass on a tangent of zero without a word.
        raise NotImplementedError("the solver has no forward-mode derivative; use backward or autograd.grad")
    if arguments.is_dense and isinstance(settings.preconditioner, str):
        return Outcome(*_solve(*arguments, *settings))
    if torch.compiler.is_compiling():
        return torch.compiler.disable(solve_implicit)(arguments, settings)
    return solve_implicit(arguments, settings)


def _may_have_tangent(value: Any) -> bool:
    if isinstance(value, Tensor):
        return forward_ad.unpack_dual(value).tangent is not None
    return isinstance(value, Operator)


_SETTINGS = (
    "bool simplex, str method, int? max_pivots, str preconditioner, bool check, "
    "bool gram, float ridge, float tol, bool single, bool coarse"
)


def _operator(name: str, tensors: str, results: int) -> Callable[..., torch.library.CustomOpDef]:
    """Define an operator that takes the settings after its tensors. It makes the host wait for a GPU."""
    schema = f"({tensors}, {_SETTINGS}) -> ({', '.join(['Tensor'] * results)})"
    return partial(register_operator, name, schema=schema, host_waits=True)


@_operator("solve", "Tensor matrix, Tensor vector, Tensor? B, Tensor? c, Tensor? start", len(Outcome._fields))
def _solve(matrix: Tensor, vector: Tensor, B: Any, c: Any, start: Any, *settings: Any) -> tuple[Tensor, ...]:
    with torch.autocast(vector.device.type, enabled=False):
        return tuple(plan.solve_on_tensors(Arguments(matrix, vector, B, c, start), Settings(*settings)))


@_solve.register_fake
def _(matrix: Tensor, vector: Tensor, B: Any, c: Any, start: Any, *settings: Any) -> tuple[Tensor, ...]:
    rows = int(Settings(*settings).simplex) if B is None else B.shape[1]
    return tuple(empty_tensors(vector, matrix.shape[2], rows))


@_operator("solve_adjoint", "Tensor matrix, Tensor vector, Tensor? B, Tensor? c, Tensor x, Tensor g", 2)
def _adjoint(matrix: Tensor, vector: Tensor, B: Any, c: Any, x: Tensor, g: Tensor, *settings: Any) -> Any:
    return plan.solve_adjoint(Arguments(matrix, vector, B, c), Settings(*settings), x, g)


@_adjoint.register_fake
def _(matrix: Tensor, vector: Tensor, B: Any, c: Any, x: Tensor, g: Tensor, *settings: Any) -> Any:
    return x.new_empty(x.shape), x.new_empty((x.shape[0], 0 if B is None else B.shape[1]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, multipliers, _, *others = output
    ctx.save_for_backward(*inputs[:4], x, multipliers)
    ctx.settings = Settings(*inputs[5:])
    ctx.mark_non_differentiable(multipliers, *others)
    ctx.set_materialize_grads(False)


def _outer(stack: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The sum of left right' over the problems that share each matrix of `stack`."""
    count, repeat = stack.shape[0], left.shape[0] // max(stack.shape[0], 1)
    if repeat == 1:
        return left[:, :, None] * right[:, None]
    return left.reshape(count, repeat, left.shape[1]).mT @ right.reshape(count, repeat, right.shape[1])


def _backward(
    ctx: Any, grad_x: Tensor | None, _: Any, grad_objective: Tensor | None, *__: Any
) -> tuple[Any, ...]:
    matrix, vector, B, c, x, v = ctx.saved_tensors
    if grad_x is None:
        u, w = torch.zeros_like(x), torch.zeros_like(v)
    else:
        u, w = _adjoint(matrix, vector, B, c, x, grad_x, *ctx.settings)
    grads: list[Any] = [None] * len(ctx.needs_input_grad)
    # At a minimum the objective does not feel x move, so it adds only its explicit derivatives.
    pull = None if grad_objective is None else grad_objective[:, None]
    grad_b, half = (u, u) if pull is None else (u - pull * x, u - 0.5 * pull * x)
    with torch.autocast(x.device.type, enabled=False):
        if ctx.needs_input_grad[0] and ctx.settings.gram:
            cross = _outer(matrix, grouped_product(half, matrix.mT), x)
            cross = cross + _outer(matrix, grouped_product(x, matrix.mT), half)
            grads[0] = _outer(matrix, vector, grad_b) - cross
        elif ctx.needs_input_grad[0]:
            grads[0] = -0.5 * _outer(matrix, half, x)
            grads[0] = grads[0] + grads[0].mT
        if ctx.needs_input_grad[1]:
            grads[1] = grouped_product(grad_b, matrix.mT) if ctx.settings.gram else grad_b
        if B is not None:
            grads[3] = w if pull is None else w - pull * v
            grads[2] = -_outer(B, v, u) - _outer(B, grads[3], x) if ctx.needs_input_grad[2] else None
    return tuple(grads)


_solve.register_autograd(_backward, setup_context=_remember)
