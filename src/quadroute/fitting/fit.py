"""`fit_router`: refit each MoE's router in turn, and keep a fit only if held-out loss falls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from quadroute.fitting.columns import RIDGES, TEMPERATURE, Columns
from quadroute.fitting.groups import RIDGE, Groups
from quadroute.fitting.method import Method
from quadroute.fitting.probe import Probe, TokenLoss
from quadroute.fitting.routers import FittedRouter, base_router
from quadroute.fitting.selection import select
from quadroute.layer.moe import MoE
from quadroute.runtime.errors import check_choice, check_range


@dataclass(frozen=True)
class LayerFit:
    """One layer's fit. The losses are held-out means without and with `router`, whether or not it was kept.

    Unless `moved`, cross-validation found no clear gain, and `router` routes as the layer did.
    `A` and `b` are the simplex problems that were solved, one row of `b` for each column or group.
    """

    name: str
    router: FittedRouter = field(repr=False)
    A: Tensor = field(repr=False)
    b: Tensor = field(repr=False)
    moved: bool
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
    chosen = _method(layers, method, max_active, temperature, ridge)
    batches, held_out = _split(list(batches), held_out)
    with evaluating(model):
        fits = [
            _fit_layer(name, chosen, Probe(model, moe, batches, loss), held_out)
            for name, moe in layers.items()
        ]
    for fit in fits:
        fit.router.training = fit.router.base.training
    return RouterFit(
        layers=tuple(fits),
        loss_before=fits[0].loss_before,
        loss_after=fits[-1].loss_after if fits[-1].kept else fits[-1].loss_before,
        kept=any(fit.kept for fit in fits),
        pivots=sum(fit.pivots for fit in fits),
        matvecs=sum(fit.matvecs for fit in fits),
        residual=max(fit.residual for fit in fits),
    )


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


def _fit_layer(name: str, method: Method, probe: Probe, held_out: Sequence[Any]) -> LayerFit:
    """Fit one layer, and leave the fit in it if it is kept."""
    present, judge = probe.moe.router, replace(probe, batches=held_out)
    before = after = judge.token_losses(present).mean().item()
    selection = select(method, probe, held_out)
    router = selection.best.router
    if selection.is_clear:
        after = judge.token_losses(router).mean().item()
    elif isinstance(present, FittedRouter):
        router = present
    else:
        router = method.unchanged(present).to(selection.best.b.device)
    if after < before:
        probe.moe.router = router
    solutions = [solution for candidate in selection.tried for solution in candidate.solutions]
    return LayerFit(
        name=name,
        router=router,
        A=selection.best.A,
        b=selection.best.b,
        moved=selection.is_clear,
        kept=after < before,
        loss_before=before,
        loss_after=after,
        pivots=sum(int(solution.pivots.sum()) for solution in solutions),
        matvecs=sum(int(solution.matvecs.sum()) for solution in solutions),
        residual=max(float(solution.residual.max()) for solution in solutions),
    )


def _method(
    layers: dict[str, MoE], method: str, max_active: int | None, temperature: float, ridge: float | None
) -> Method:
    if not layers:
        raise ValueError("the model holds no quadroute MoE, so there is no router to fit")
    check_choice("method", method, ("columns", "groups"))
    check_range("temperature", temperature, 1e-6, 1e6)
    if ridge is not None:
        check_range("ridge", ridge, 0, 1e12)
    if method == "columns":
        if max_active is not None:
            raise ValueError("max_active limits a fit by groups; pass method='groups'")
        return Columns(temperature, RIDGES if ridge is None else (ridge,))
    if max_active is not None:
        for moe in layers.values():
            check_range("max_active", max_active, base_router(moe.router).top_k, moe.router.num_experts)
    return Groups(max_active, RIDGE if ridge is None else ridge)


def _split(batches: list[Any], held_out: Iterable[Any] | None) -> tuple[list[Any], list[Any]]:
    fit, judge = (batches[::2], batches[1::2]) if held_out is None else (batches, list(held_out))
    if not fit or not judge:
        raise ValueError("fit_router needs a batch to fit on and another to hold out")
    return fit, judge
