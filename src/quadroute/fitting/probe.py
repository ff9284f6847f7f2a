"""Ask a frozen model what its loss would be if one layer's tokens went to other experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quadroute.layer.moe import MoE
from quadroute.routers.routing import Routing

TokenLoss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Scores:
    """For N routed tokens: a figure for each of E experts, and how the layer routes them now."""

    by_expert: Tensor
    preferences: Tensor
    experts: Tensor
    weights: Tensor


@dataclass(frozen=True)
class _Call:
    """What one call of the layer saw, with tokens flattened."""

    moe: MoE
    x: Tensor
    experts: Tensor
    weights: Tensor
    preferences: Tensor

    def routed_output(self) -> Tensor:
        return self.moe.experts(self.x, self.experts, self.weights)

    def output_of(self, expert: int) -> Tensor:
        """The output if `expert` alone took each token's whole gate."""
        gate = self.weights.sum(1, keepdim=True)
        return self.moe.experts(self.x, torch.where(self.routed[:, None], expert, -1), gate)

    @property
    def routed(self) -> Tensor:
        return (self.experts >= 0).any(1)


@dataclass(frozen=True)
class Probe:
    """One MoE of a model, with the batches and the per-token loss by which its experts are scored."""

    model: nn.Module
    moe: MoE
    batches: Sequence[Any]
    loss: TokenLoss

    @torch.no_grad()
    def losses(self) -> Scores:
        """Each token's loss with the layer's tokens all sent to one expert: one pass for each expert."""
        scored = []
        for batch in self.batches:
            call, _ = self._run(batch, lambda call: call.x.new_zeros(call.x.shape))
            routed = call.routed_output()
            changes = (call.output_of(expert) - routed for expert in range(self.moe.router.num_experts))
            losses = [self._run(batch, lambda _, change=change: change)[1] for change in changes]  # type: ignore[misc]
            if losses[0].numel() != len(call.x):
                raise ValueError(
                    f"fitting by columns needs one loss for each of the layer's {len(call.x)} tokens, "
                    f"got shape {tuple(losses[0].shape)}"
                )
            scored.append((call, torch.stack([loss.flatten() for loss in losses], 1)))
        return _gather(scored)

    def slopes(self) -> Scores:
        """The first-order change in the summed loss if one token moved to one expert: one backward pass."""
        scored = []
        for batch in self.batches:
            call, gradient = self._output_gradient(batch)
            with torch.no_grad():
                routed = call.routed_output()
                changes = (call.output_of(expert) - routed for expert in range(self.moe.router.num_experts))
                scored.append((call, torch.stack([(gradient * change).sum(1) for change in changes], 1)))
        return _gather(scored)

    def _output_gradient(self, batch: Any) -> tuple[_Call, Tensor]:
        nudge: list[Tensor] = []

        def zero(call: _Call) -> Tensor:
            nudge.append(torch.zeros_like(call.x, requires_grad=True))
            return nudge[0]

        with torch.enable_grad():
            call, losses = self._run(batch, zero)
            return call, torch.autograd.grad(losses.sum(), nudge[0])[0].float()

    def _run(self, batch: Any, change: Callable[[_Call], Tensor]) -> tuple[_Call, Tensor]:
        """The losses of `batch` with `change` added to the layer's output."""
        calls = []

        def hook(_: nn.Module, args: tuple, options: dict, output: tuple[Tensor, Routing]) -> tuple:
            y, routing = output
            x = args[0] if args else options["x"]
            parts = (x, routing.experts, routing.weights, routing.preferences())
            calls.append(_Call(self.moe, *(part.detach().reshape(-1, part.shape[-1]) for part in parts)))
            return y + change(calls[-1]).view(y.shape).to(y.dtype), routing

        with self.moe.register_forward_hook(hook, with_kwargs=True):
            losses = self.loss(self.model, batch)
        if len(calls) != 1:
            raise ValueError(f"the loss must call each MoE once a batch, but called one {len(calls)} times")
        return calls[0], losses


def _gather(scored: list[tuple[_Call, Tensor]]) -> Scores:
    """Join the batches, without padding and dropped tokens."""
    parts = [
        [
            part[call.routed]
            for part in (figures.double(), call.preferences.double(), call.experts, call.weights)
        ]
        for call, figures in scored
    ]
    scores = Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
    if not len(scores.experts):
        raise ValueError("the calibration batches hold no routed token")
    if not scores.by_expert.isfinite().all():
        raise ValueError("the loss is not finite on the calibration batches; give padding a loss of zero")
    return scores
