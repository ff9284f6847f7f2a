"""Everything that is recorded of one trained model."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from statistics import median
from typing import Any

import torch

from quadroute.experiments.evaluation import eval_routing, perplexity
from quadroute.experiments.layer_time import layer_times
from quadroute.experiments.precision import autocast
from quadroute.experiments.race import Race
from quadroute.experiments.rivals import Problems
from quadroute.experiments.trainer import Trainer
from quadroute.fitting import LayerFit, RouterFit
from quadroute.fitting.routers import routed_by

_RACE_PROBLEMS = 8
_RACE_MATVECS = 60


@dataclass(frozen=True, kw_only=True)
class Run:
    """One router, learning rate and seed. docs/compare.md defines each field."""

    router: str
    seed: int
    learning_rate: float
    valid_perplexity: float | None
    test_perplexity: float | None
    train_loss: float
    auxiliary_loss: float
    dropped_fraction: float
    forced_fraction: float
    padding_share: float
    active_experts: float
    load_cv: float
    max_violation: float
    eval_load_cv: float
    route_agreement: float
    parameters: int
    router_flops: int
    expert_flops: float
    step_ms: float | None
    routing_ms: float | None = None
    dispatch_ms: float | None = None
    refits_kept: list[bool] = field(default_factory=list)
    refit_kept: bool | None = None
    refit_perplexity: float | None = None
    refit_tried_perplexity: float | None = None
    refit_pivots: int | None = None
    refit_matvecs: int | None = None
    refit_residual: float | None = None
    refit_race: dict[str, dict[str, list[float]]] = field(default_factory=dict, repr=False)
    curves: dict[str, list] = field(repr=False)


def measure(router: str, trainer: Trainer) -> Run:
    """Evaluate the trained model, then refit its routers and evaluate again. It is left in eval mode."""
    model, corpus, settings, device = trainer.model, trainer.corpus, trainer.settings, trainer.device
    means, curves = trainer.history.means(), trainer.history.curves()
    del means["loss"]
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        autocast(settings.precision, device),
    ):
        trainer.seed_noise()
        times = (
            layer_times(model, corpus.train[: settings.batch].long(), settings.expert_hidden)
            if trainer.step_times
            else {}
        )
        eval_load_cv, route_agreement = eval_routing(model, corpus.valid, settings.batch)
        valid = perplexity(model, corpus.valid, settings.batch)
        width = settings.expert_hidden * means["active_experts"] if model.moes else settings.shape.hidden
        return Run(
            router=router,
            seed=trainer.seed,
            learning_rate=trainer.learning_rate,
            valid_perplexity=valid,
            test_perplexity=perplexity(model, corpus.test, settings.batch),
            train_loss=curves["loss"][-1],
            eval_load_cv=eval_load_cv,
            route_agreement=route_agreement,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            router_flops=model.moes[0].router.flops_per_token if model.moes else 0,
            expert_flops=6 * settings.shape.width * width,
            step_ms=median(trainer.step_times) if trainer.step_times else None,
            refits_kept=trainer.refits_kept,
            curves=curves,
            **means,
            **times,
            **(_refit_figures(trainer, fit, valid) if valid and (fit := trainer.refit()) else {}),
        )


def _refit_figures(trainer: Trainer, fit: RouterFit, before: float) -> dict[str, Any]:
    """The validation text chose nothing, so it also judges the fits that were rejected."""
    model, valid, batch = trainer.model, trainer.corpus.valid, trainer.settings.batch
    after = tried = perplexity(model, valid, batch) if fit.kept else before
    if not all(layer.kept for layer in fit.layers):
        with ExitStack() as stack:
            for layer, moe in zip(fit.layers, model.moes, strict=True):
                stack.enter_context(routed_by(moe, layer.router))
            tried = perplexity(model, valid, batch)
    return {
        "refit_kept": fit.kept,
        "refit_perplexity": after,
        "refit_tried_perplexity": tried,
        "refit_pivots": fit.pivots,
        "refit_matvecs": fit.matvecs,
        "refit_residual": fit.residual,
        "refit_race": _race(fit.layers[-1]),
    }


def _race(layer: LayerFit) -> dict[str, dict[str, list[float]]]:
    A = layer.A if layer.A.ndim == 2 else layer.A[:_RACE_PROBLEMS]
    traces = Race(Problems(A.cpu(), layer.b[:_RACE_PROBLEMS].cpu())).traces(_RACE_MATVECS)
    return {name: asdict(trace) for name, trace in traces.items()}
