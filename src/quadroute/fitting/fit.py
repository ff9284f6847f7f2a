"""`fit_router`: refit each MoE's router in turn, and keep a fit only if held-out loss clearly falls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from quadroute.fitting.columns import column_problem
from quadroute.fitting.groups import group_problem, sparse_mixtures
from quadroute.fitting.probe import Probe, TokenLoss
from quadroute.fitting.routers import ColumnRouter, FittedRouter, GroupRouter, base_router, install
from quadroute.layer.moe import MoE
from quadroute.qp import Solution, solve
from quadroute.runtime.errors import check_choice, check_range

TEMPERATURE = 0.25
GROUP_RIDGE = 30.0

# How far a fit may move. Each is solved from the same scores, and held-out loss picks one.
COLUMN_RIDGES = (0.03, 1.0, 30.0)
CURVATURES = (8.0, 2.0, 0.5)

# The best of three fits that change nothing but noise would otherwise be kept more often than not.
_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class _Candidate:
    router: FittedRouter
    A: Tensor
    b: Tensor
    solutions: list[Solution]


@dataclass(frozen=True)
class LayerFit:
    """One layer's fit. The losses are held-out means without and with `router`, whether or not it was kept.

    `A` and `b` are the simplex problems that were solved, one row of `b` for each column or group.
    """

    name: str
    router: FittedRouter = field(repr=False)
    A: Tensor = field(repr=False)
    b: Tensor = field(repr=False)
    kept: bool
    loss_before: float
    loss_after: float
    pivots: int
    matvecs: int
    residual: float


@dataclass(frozen=True)
class RouterFit:
    """The fits of all layers, and the held-out loss of the model as it came and as it is left."""

    layers: tuple[LayerFit, ...]
    loss_before: float
    loss_after: float
    kept: bool
    pivots: int
    matvecs: int
    residual: float


def fit_router(
    model: nn.Module,
    batches: Iterable[Any],
    loss: TokenLoss,
    *,
    held_out: Iterable[Any] | None = None,
    method: str = "columns",
    max_active: int | None = None,
    temperature: float = TEMPERATURE,
    ridge: float | None = None,
) -> RouterFit:
    """Refit the router of every `MoE` in `model`, in place, with all weights frozen.

    `loss(model, batch)` returns one loss for each token. Without `held_out`, every second batch is held out.
    `method` is "columns" or "groups"; `max_active` limits a group's experts, by default to top-k.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MoE)}
    _check_options(layers, method, max_active, temperature, ridge)
    batches, held_out = _split(list(batches), held_out)
    fits = []
    with evaluating(model):
        current = _token_losses(model, held_out, loss)
        for name, moe in layers.items():
            probe = Probe(model, moe, batches, loss)
            if method == "columns":
                candidates = _by_columns(probe, temperature, COLUMN_RIDGES if ridge is None else [ridge])
            else:
                candidates = _by_groups(probe, max_active, GROUP_RIDGE if ridge is None else ridge)
            fit, losses = _judge(name, probe, candidates, held_out, current)
            fits.append(fit)
            if fit.kept:
                install(moe, fit.router)
                current = losses
    for fit in fits:
        fit.router.training = fit.router.base.training
    return RouterFit(
        layers=tuple(fits),
        loss_before=fits[0].loss_before,
        loss_after=current.mean().item(),
        kept=any(fit.kept for fit in fits),
        pivots=sum(fit.pivots for fit in fits),
        matvecs=sum(fit.matvecs for fit in fits),
        residual=max(fit.residual for fit in fits),
    )


@contextmanager
def routed_by(moe: MoE, router: nn.Module) -> Iterator[None]:
    """Give `moe` another router for the length of the block."""
    previous = moe.router
    install(moe, router)
    try:
        yield
    finally:
        install(moe, previous)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode for the length of the block, then each module back in its own mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _by_columns(probe: Probe, temperature: float, ridges: Sequence[float]) -> list[_Candidate]:
    previous, base = probe.moe.router, base_router(probe.moe.router)
    with routed_by(probe.moe, base):
        losses = probe.losses()
    start = previous.mixing.T if isinstance(previous, ColumnRouter) else torch.eye(base.num_experts)
    candidates = []
    for ridge in ridges:
        A, b = column_problem(losses, temperature=temperature, ridge=ridge)
        solution = solve(A, b, simplex=True, method="cg", start=start.to(A))
        candidates.append(_Candidate(ColumnRouter(base, solution.x.T), A, b, [solution]))
    return candidates


def _by_groups(probe: Probe, max_active: int | None, ridge: float) -> list[_Candidate]:
    base = base_router(probe.moe.router)
    with routed_by(probe.moe, base):
        slopes = probe.slopes()
    max_active, candidates = max_active or base.top_k, []
    for curvature in CURVATURES:
        problem = group_problem(slopes, curvature=curvature, ridge=ridge)
        solutions = sparse_mixtures(problem, max_active)
        gains = problem.change(solutions[-1].x) < 0
        router = GroupRouter.from_mixtures(base, problem.keys[gains], solutions[-1].x[gains], max_active)
        candidates.append(_Candidate(router, problem.A, problem.b, solutions))
    return candidates


def _judge(
    name: str, probe: Probe, candidates: list[_Candidate], held_out: list[Any], before: Tensor
) -> tuple[LayerFit, Tensor]:
    """The candidate with the lowest held-out loss, the solver's work on all, and that one's token losses."""
    trials = []
    for candidate in candidates:
        with routed_by(probe.moe, candidate.router):
            trials.append((candidate, _token_losses(probe.model, held_out, probe.loss)))
    best, after = min(trials, key=lambda trial: trial[1].mean().item())
    gains = before - after
    solutions = [solution for candidate in candidates for solution in candidate.solutions]
    fit = LayerFit(
        name=name,
        router=best.router,
        A=best.A,
        b=best.b,
        kept=bool(gains.mean() > _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5),
        loss_before=before.mean().item(),
        loss_after=after.mean().item(),
        pivots=sum(int(solution.pivots.sum()) for solution in solutions),
        matvecs=sum(int(solution.matvecs.sum()) for solution in solutions),
        residual=max(float(solution.residual.max()) for solution in solutions),
    )
    return fit, after


def _check_options(
    layers: dict[str, MoE], method: str, max_active: int | None, temperature: float, ridge: float | None
) -> None:
    if not layers:
        raise ValueError("the model holds no quadroute MoE, so there is no router to fit")
    check_choice("method", method, ("columns", "groups"))
    check_range("temperature", temperature, 1e-6, 1e6)
    if ridge is not None:
        check_range("ridge", ridge, 0, 1e12)
    if max_active is not None and method != "groups":
        raise ValueError("max_active limits a fit by groups; pass method='groups'")
    for moe in layers.values() if max_active is not None else ():
        check_range("max_active", max_active or 0, base_router(moe.router).top_k, moe.router.num_experts)


def _split(batches: list[Any], held_out: Iterable[Any] | None) -> tuple[list[Any], list[Any]]:
    fit, judge = (batches[::2], batches[1::2]) if held_out is None else (batches, list(held_out))
    if not fit or not judge:
        raise ValueError("fit_router needs a batch to fit on and another to hold out")
    return fit, judge


@torch.no_grad()
def _token_losses(model: nn.Module, batches: Sequence[Any], loss: TokenLoss) -> Tensor:
    losses = torch.cat([loss(model, batch).flatten() for batch in batches])
    if not losses.isfinite().all():
        raise ValueError("the loss is not finite on the held-out batches; give padding a loss of zero")
    return losses.double()
