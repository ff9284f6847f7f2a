"""Active-set CG for a batch. Every problem advances by one shared product, whatever its stage.

A problem either takes a CG step on its face, where x may leave the bounds, or jumps: it drops its negative
variables and gets a fresh gradient. Freeing variables needs no product. Only a jump can be certified.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.iterative.preconditioners import Inverse, Projector
from quadroute.qp.iterative.projected_steps import inspect_pair, project
from quadroute.qp.precision import FLAT, MARGIN
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import NOT_CONVEX, OPTIMAL, STALLED

# Descent takes over after this many jumps without a gain, or this many exchanges in all.
_PATIENCE, _MAX_EXCHANGES = 6, 200


@dataclass
class State:
    """One row for each unfinished problem; per-problem numbers are columns, so that they broadcast."""

    weights: Tensor
    x: Tensor
    gradient: Tensor
    free: Tensor
    direction: Tensor
    energy: Tensor  # r'Mr at the last CG step; infinite after a restart
    fresh: Tensor  # the gradient comes from a product with x, not from the recurrence
    best_x: Tensor  # the lowest feasible point
    best_gradient: Tensor
    failures: Tensor  # jumps since the last one that gained
    steps: Tensor  # CG steps since the last jump
    pivots: Tensor
    status: Tensor  # why it must give up, or OPTIMAL
    index: Tensor  # its place among all the problems

    def take(self, rows: Tensor) -> "State":
        return State(**{name: value[rows] for name, value in vars(self).items()})


class Reached(NamedTuple):
    """Where each problem ended: within its aim if its status is OPTIMAL, and otherwise at its best point."""

    x: Tensor
    gradient: Tensor
    v: Tensor
    pivots: Tensor
    products: Tensor
    status: Tensor


def exchange_faces(
    problem: Quadratic,
    x: Tensor,
    gradient: Tensor,
    weights: Tensor,
    inverse: Inverse,
    aim: float,
    budget: float,
) -> Reached:
    """From a feasible x with a fresh gradient, to a residual of `aim`, in at most `budget` products."""
    state = _start(problem, x, gradient, weights)
    reached = Reached._make(part.clone() for part in (x, gradient, problem.c, *[state.status] * 3))
    products, projector = 0, Projector.build(problem, inverse, weights, state.free)
    while True:
        v = projector.multipliers(state.gradient)
        finished = _collect(problem, state, v, aim, products, reached)
        if finished.any():
            rows = (~finished).nonzero()[:, 0]
            if not len(rows):
                return reached
            problem, state, v = problem.take(rows), state.take(rows), v[rows]
            projector = replace(projector, weights=projector.weights[rows], lifted=projector.lifted[rows])
        jumps, widened = _decide(problem, state, v, aim)
        target = state.x
        if jumps.any():
            target, projector = _land(problem, state, jumps, inverse)
        elif widened:
            projector = Projector.build(problem, inverse, state.weights, state.free)
        _advance(problem, state, projector, jumps, target)
        products += 1
        if products >= budget:
            state.status = state.status.clamp(min=STALLED)


def _start(problem: Quadratic, x: Tensor, gradient: Tensor, weights: Tensor) -> State:
    zeros = torch.zeros(len(x), 1, dtype=torch.int32, device=x.device)
    return State(
        index=torch.arange(len(x), device=x.device),
        weights=weights,
        x=x,
        gradient=gradient,
        free=x > 0,
        direction=torch.zeros_like(x),
        energy=zeros.double() + torch.inf,
        fresh=zeros == 0,
        best_x=x,
        best_gradient=gradient,
        failures=zeros,
        steps=zeros,
        pivots=zeros,
        status=zeros[:, 0],
    )


def _collect(
    problem: Quadratic, state: State, v: Tensor, aim: float, products: int, reached: Reached
) -> Tensor:
    """Move the problems that have met their aim, or that must give up, to `reached`."""
    limit = min(problem.settings.pivot_limit(problem.hessian.size) - 1, _MAX_EXCHANGES)
    stalled = ((state.failures > _PATIENCE) | (state.pivots > limit))[:, 0]
    solved = state.fresh[:, 0] & (state.status == OPTIMAL)
    if solved.any():
        solved &= certificate.residual(problem, state.x, state.gradient, v, strict=True) <= aim
    finished = solved | stalled | (state.status != OPTIMAL)
    if finished.any():
        x = torch.where(solved[:, None], state.x, state.best_x)
        gradient = torch.where(solved[:, None], state.gradient, state.best_gradient)
        status = torch.where(solved, OPTIMAL, state.status.clamp(min=STALLED))
        parts = (x, gradient, v, state.pivots[:, 0], torch.full_like(status, products), status)
        for whole, part in zip(reached, parts, strict=True):
            whole[state.index[finished]] = part[finished]
    return finished


def _decide(problem: Quadratic, state: State, v: Tensor, aim: float) -> tuple[Tensor, bool]:
    """Free the variables that want it, and say which problems jump. Signs only ever cut CG short."""
    reduced = state.gradient + problem.columns_times(v) if v.shape[1] else state.gradient
    sizes = certificate.gradient_sizes(problem, state.x, state.gradient, v, strict=True)
    limit = sizes.mul_(0.5 * aim)
    inside = reduced * state.free
    wanted = (reduced < -limit) & ~state.free & problem.allowed
    converged = (inside.abs() <= limit).all(1, keepdim=True)

    def energy(values: Tensor) -> Tensor:
        return (values / problem.scale).square_().sum(1, keepdim=True)

    bar = energy(inside) * (MARGIN * 4.0**state.failures).square() * ~converged
    negative = (state.x.clamp(max=0) * problem.scale).square_().sum(1, keepdim=True)
    outside = energy(reduced * wanted)
    exchange = negative + outside > bar
    # CG is finite in exact arithmetic; far past that count, rounding has taken over.
    tired = state.steps > 3 * state.free.sum(1, keepdim=True) + 20
    jumps = (exchange & (negative > 0)) | (converged & ~exchange)
    state.status = state.status.maximum(STALLED * tired[:, 0].int())
    if not exchange.any():
        return jumps, False
    state.free = state.free | (wanted & exchange)
    state.energy = state.energy.masked_fill(exchange, torch.inf)
    state.pivots = state.pivots + exchange
    return jumps, True


def _land(problem: Quadratic, state: State, jumps: Tensor, inverse: Inverse) -> tuple[Tensor, Projector]:
    """Drop the negative variables of the problems that jump, and return to Bx = c."""
    state.free = state.free & ~(jumps & (state.x < 0))
    if problem.is_projectable:
        target = project(problem, state.x, state.weights * (state.free & (state.x > 0)))
        state.free = state.free & ~(jumps & (state.x > 0) & (target == 0))
        return target, Projector.build(problem, inverse, state.weights, state.free)
    projector = Projector.build(problem, inverse, state.weights, state.free)
    return projector.restore(problem, state.x * state.free), projector


def _advance(problem: Quadratic, state: State, projector: Projector, jumps: Tensor, target: Tensor) -> None:
    """Spend one product on each problem: at `target` if it jumps, and otherwise on a CG step."""
    reduced = state.gradient
    if problem.B.shape[1]:
        reduced = reduced + problem.columns_times(projector.multipliers(reduced))
    scaled = projector.apply(reduced)
    energy = (reduced * scaled).sum(1, keepdim=True)
    direction = (state.direction * (energy / state.energy).nan_to_num_(posinf=0.0)).sub_(scaled)
    if problem.B.shape[1]:
        direction -= (projector.lifted * problem.rows_times(direction)[:, :, None]).sum(1)
    any_jump = bool(jumps.any())
    product = problem.hessian.times(torch.where(jumps, target, direction) if any_jump else direction)
    curvature = (direction * product).sum(1, keepdim=True)
    squared = (direction * problem.scale).square_().sum(1, keepdim=True)
    curved = curvature > FLAT * squared
    length = torch.where(curved, energy / curvature, 0)
    concave = ~jumps & (curvature < -problem.slack * squared)
    state.status = state.status.masked_fill(concave[:, 0], NOT_CONVEX)
    state.status = state.status.maximum(STALLED * (~jumps & ~curved)[:, 0].int())
    x, gradient = state.x.addcmul(length, direction), state.gradient.addcmul(length, product)
    if (leaving := state.fresh & ~jumps).any():
        found = inspect_pair(problem, state.x, state.gradient, x, gradient)
        state.status = state.status.maximum(found * leaving[:, 0])
    state.x, state.gradient = x, gradient
    state.direction, state.energy = direction, energy.masked_fill_(jumps, torch.inf)
    state.fresh, state.steps = jumps, (state.steps + 1) * ~jumps
    if any_jump:
        state.x = torch.where(jumps, target, state.x)
        state.gradient = torch.where(jumps, product - problem.b, state.gradient)
        _keep_best(problem, state, projector, jumps)


def _keep_best(problem: Quadratic, state: State, projector: Projector, jumps: Tensor) -> None:
    found = inspect_pair(problem, state.best_x, state.best_gradient, state.x, state.gradient)
    state.status = state.status.maximum(found * jumps[:, 0])
    # A difference of two objectives would lose the last gains to rounding.
    slopes = state.gradient + state.best_gradient
    slopes += problem.columns_times(projector.multipliers(slopes))
    falls = ((state.x - state.best_x) * slopes).sum(1) < 0
    feasible = (state.x >= 0).all(1) & (certificate.row_violation(problem, state.x) <= problem.settings.tol)
    gained = jumps & (feasible & falls)[:, None]
    state.best_x = torch.where(gained, state.x, state.best_x)
    state.best_gradient = torch.where(gained, state.gradient, state.best_gradient)
    state.failures = torch.where(gained, 0, state.failures + jumps)
