"""Choose how far a fit moves, by cross-validation, with no change at all among the choices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quadroute.fitting.method import Candidate, Method
from quadroute.fitting.probe import Probe, Scores
from quadroute.fitting.routers import base_router, routed_by

# Without a margin, the best of several fits that follow only noise would win more often than not.
_STANDARD_ERRORS = 3.0


@dataclass(frozen=True)
class Selection:
    """`best` is fitted on all batches. It is worth trying only if `is_clear`."""

    best: Candidate
    is_clear: bool
    tried: list[Candidate]


def select(method: Method, probe: Probe, held_out: Sequence[Any]) -> Selection:
    """Fit on each half of the batches and judge on the other. A lone batch is judged on `held_out`."""
    present = probe.moe.router
    halves = [replace(probe, batches=half) for half in (probe.batches[::2], probe.batches[1::2]) if half]
    judges = halves[::-1] if len(halves) == 2 else [replace(probe, batches=held_out)]
    with routed_by(probe.moe, base_router(present)):
        scores = [method.score(half) for half in halves]
    before = torch.cat([judge.token_losses(present) for judge in judges])
    tried: list[Candidate] = []
    outcomes = {}
    for damping in method.dampings:
        fits = [method.fit(half, present, damping) for half in scores]
        after = torch.cat([judge.token_losses(fit.router) for judge, fit in zip(judges, fits, strict=True)])
        tried += fits
        outcomes[damping] = after
        # A fit that clearly harms is not mended by a longer step.
        if _sure_gain(after, before) > 0:
            break
    damping = max(outcomes, key=lambda damping: _sure_gain(before, outcomes[damping]))
    is_clear = _sure_gain(before, outcomes[damping]) > 0
    if is_clear and not method.scales_gates:
        # Experts that know nothing of a token calm an overconfident layer: the loss falls, and errors rise.
        halved = torch.cat([judge.token_losses(present, 0.5) for judge in judges])
        is_clear = bool(outcomes[damping].mean() < halved.mean())
    best = method.fit(Scores.joined(scores), present, damping)
    return Selection(best, is_clear, [*tried, best])


def _sure_gain(before: Tensor, after: Tensor) -> float:
    """The fall in mean loss, less its margin."""
    gains = before - after
    return float(gains.mean() - _STANDARD_ERRORS * gains.std() / len(gains) ** 0.5)
