"""Judge a trained language model: perplexity, and how its routing differs outside training."""

import torch
from torch import Tensor

from quadroute.experiments.balance import load_cv
from quadroute.experiments.language_model import LanguageModel
from quadroute.fitting.fit import evaluating
from quadroute.routers.routing import Routing

_ROUTED_BATCHES = 8


@torch.no_grad()
def perplexity(model: LanguageModel, windows: Tensor, batch: int) -> float | None:
    """None if there is no text, or the model has diverged."""
    with evaluating(model):
        losses = [model.token_losses(rows.long()) for rows in windows.split(batch) if len(rows)]
    value = torch.cat(losses).double().mean().exp() if losses else torch.tensor(torch.nan)
    return value.item() if value.isfinite() else None


@torch.no_grad()
def eval_routing(model: LanguageModel, windows: Tensor, batch: int) -> tuple[float, float]:
    """The load CV in eval mode, and the share of routes that training and eval modes have in common.

    Batches are drawn from all over the text, as training batches are. A model with no MoE gives 0 and 1.
    """
    count = max(1, min(_ROUTED_BATCHES, len(windows) // batch))
    spread = windows[:: max(1, len(windows) // (count * batch))][: count * batch, :-1].long()
    figures = []
    for start in range(count):
        _, trained = model.train().encode(spread[start::count])
        _, served = model.eval().encode(spread[start::count])
        figures += [
            torch.stack([load_cv(evaluated.load.float()), _agreement(training, evaluated)])
            for training, evaluated in zip(trained, served, strict=True)
        ]
    cv, agreement = torch.stack(figures).mean(0).tolist() if figures else (0.0, 1.0)
    return cv, agreement


def _agreement(first: Routing, second: Routing) -> Tensor:
    ours, theirs = first.experts, second.experts
    common = (ours[..., :, None] == theirs[..., None, :]).any(-1) & (ours >= 0)
    return common.sum() / torch.maximum((ours >= 0).sum(), (theirs >= 0).sum())
