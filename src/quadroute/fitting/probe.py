"""Ask a frozen model what its loss would be if one layer's tokens went to other experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quadroute.fitting.routers import ranked_preferences
from quadroute.layer.moe import MoE
from quadroute.routers.routing import Routing

TokenLoss = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Scores:
    """For N routed tokens: a figure for each of E experts, and their loss and routes as they are now."""

    by_expert: Tensor
    losses: Tensor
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

    def changes(self) -> Iterator[Tensor]:
        """For each expert, the change in output if it alone took each token's whole gate."""
        now, gate = self.moe.experts(self.x, self.experts, self.weights), self.weights.sum(1, keepdim=True)
        for expert in range(self.moe.router.num_experts):
            yield self.moe.experts(self.x, torch.where(self.routed[:, None], expert, -1), gate) - now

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
            call, losses = self._run(batch, torch.zeros_like)
            trials = [self._run(batch, change.to)[1] for change in call.changes()]
            scored.append((call, torch.stack(trials, 1), losses))
        return _gather(scored)

    @torch.no_grad()
    def slopes(self) -> Scores:
        """The first-order change in the summed loss if one token moved to one expert: one backward pass."""
        scored = []
        for batch in self.batches:
            call, losses, gradient = self._output_gradient(batch)
            slopes = [(gradient * change).sum(1) for change in call.changes()]
            scored.append((call, torch.stack(slopes, 1), losses))
        return _gather(scored)

    @torch.enable_grad()
    def _output_gradient(self, batch: Any) -> tuple[_Call, Tensor, Tensor]:
        nudges: list[Tensor] = []

        def zero(output: Tensor) -> Tensor:
            nudges.append(torch.zeros_like(output, requires_grad=True))
            return nudges[0]

        call, losses = self._run(batch, zero)
        return call, losses.detach(), torch.autograd.grad(losses.sum(), nudges[0])[0].float()

    def _run(self, batch: Any, change: Callable[[Tensor], Tensor]) -> tuple[_Call, Tensor]:
        """Each token's loss with `change(output)` added to the layer's (tokens, dim) output."""
        calls = []

        def hook(_: nn.Module, args: tuple, options: dict, output: tuple[Tensor, Routing]) -> tuple:
            y, routing = output
            x = args[0] if args else options["x"]
            parts = (x, routing.experts, routing.weights, ranked_preferences(routing))
            calls.append(_Call(self.moe, *(part.detach().reshape(-1, part.shape[-1]) for part in parts)))
            return y + change(y.flatten(0, -2)).view(y.shape), routing

        with self.moe.register_forward_hook(hook, with_kwargs=True):
            losses = self.loss(self.model, batch)
        if len(calls) != 1:
            raise ValueError(f"the loss must call each MoE once a batch, but called one {len(calls)} times")
        if losses.numel() != len(calls[0].x):
            raise ValueError(
                f"the loss must give one loss for each of the layer's {len(calls[0].x)} tokens, "
                f"got shape {tuple(losses.shape)}"
            )
        return calls[0], losses.flatten()


def _gather(scored: list[tuple[_Call, Tensor, Tensor]]) -> Scores:
    """Join the batches, without padding and dropped tokens."""
    parts = []
    for call, figures, losses in scored:
        columns = (figures.double(), losses.double(), call.preferences.double(), call.experts, call.weights)
        parts.append([column[call.routed] for column in columns])
    scores = Scores(*(torch.cat(column) for column in zip(*parts, strict=True)))
    if not len(scores.experts):
        raise ValueError("the calibration batches hold no routed token")
    if not scores.by_expert.isfinite().all():
        raise ValueError("the loss is not finite on the calibration batches; give padding a loss of zero")
    return scores
