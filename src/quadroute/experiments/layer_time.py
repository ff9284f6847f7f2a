"""Where one MoE layer's forward pass spends its time, in training mode."""

from statistics import median
from typing import Any

import torch
from torch import Tensor

from quadroute.experiments.language_model import LanguageModel
from quadroute.layer.experts import FeedForward
from quadroute.runtime.device import seconds

_REPEATS = 9


@torch.no_grad()
def layer_times(model: LanguageModel, windows: Tensor, hidden: int) -> dict[str, Any]:
    """Routing time, and dispatch time: what the experts take beyond one dense block on as many rows."""
    if not model.moes:
        return {}
    moe, ids, inputs = model.train().moes[-1], windows[:, :-1].contiguous(), []
    with moe.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        routing = model.encode(ids)[1][-1]
    x = inputs[0]
    dense = FeedForward(x.shape[-1], hidden).to(x.device)
    rows = torch.randn(int((routing.experts >= 0).sum()), x.shape[-1], device=x.device)
    calls = (lambda: moe.router(x, token_ids=ids), lambda: moe(x, routing=routing), lambda: dense(rows))
    rounds = [[1e3 * seconds(call, x.device) for call in calls] for _ in range(_REPEATS)]
    router, layer, products = map(median, zip(*rounds, strict=True))
    return {"routing_ms": router, "dispatch_ms": max(0.0, layer - products)}
