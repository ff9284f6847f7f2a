"""Ask a frozen model what its loss would be if one layer's tokens went to other experts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from quadroute.fitting.routers import ranked_preferences, routed_by
from quadroute.layer.moe import MoE
from quadroute.routers.base import Router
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

    @staticmethod
    def joined(parts: Sequence["Scores"]) -> "Scores":
        return Scores(**{name: torch.cat([vars(part)[name] for part in parts]) for name in vars(parts[0])})


@dataclass(frozen=True)
class _Call:
    """What one call of the layer saw, with tokens flattened."""

    moe: MoE
    x: Tensor
    experts: Tensor
    weights: Tensor
    preferences: Tensor

    def changes(self, experts: Iterable[int]) -> Iterator[Tensor]:
        """For each of `experts`, the change in output if it alone took each token's whole gate."""
        now, gate = self.moe.experts(self.x, self.experts, self.weights), self.weights.sum(1, keepdim=True)
        for expert in experts:
            yield self.moe.experts(self.x, torch.where(self.routed[:, None], expert, -1), gate) - now

    @property
    def routed(self) -> Tensor:
        return (self.experts >= 0).any(1)

    def scores(self, by_expert: list[Tensor], losses: Tensor) -> Scores:
        """The figures of the routed tokens, which leaves out padding and dropped ones."""
        reals = (torch.stack(by_expert, 1).double(), losses.double(), self.preferences.double())
        scores = Scores(*(column[self.routed] for column in (*reals, self.experts, self.weights)))
        _check_finite(scores.by_expert)
        return scores


@dataclass(frozen=True)
class Probe:
    """One MoE of a model, with the batches and the per-token loss by which its experts are scored."""

    model: nn.Module
    moe: MoE
    batches: Sequence[Any]
    loss: TokenLoss

    @torch.no_grad()
    def token_losses(self, router: Router, scale: float = 1.0) -> Tensor:
        """The loss of every token, with `router` in the layer and its output times `scale`."""
        with routed_by(self.moe, router):
            losses = torch.cat([self._run(batch, lambda y: (scale - 1) * y)[1] for batch in self.batches])
        _check_finite(losses)
        return losses.double()

    @torch.no_grad()
    def losses(self) -> Scores:
        """Each token's loss with the layer's tokens all sent to one expert: one pass for each expert."""
        scored = []
        for batch in self.batches:
            call, losses = self._run(batch, torch.zeros_like)
            changes = call.changes(range(self.moe.router.num_experts))
            scored.append(call.scores([self._run(batch, change.to)[1] for change in changes], losses))
        return _gather(scored)

    @torch.no_grad()
    def slopes(self) -> Scores:
        """The first-order change in the summed loss if one token moved to one expert: one backward pass.

        A last column is for moving to no expert.
        """
        scored = []
        for batch in self.batches:
            call, losses, gradient = self._output_gradient(batch)
            changes = call.changes([*range(self.moe.router.num_experts), -1])
            scored.append(call.scores([(gradient * change).sum(1) for change in changes], losses))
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


def _gather(scored: list[Scores]) -> Scores:
    scores = Scores.joined(scored)
    if not len(scores.experts):
        raise ValueError("the calibration batches hold no routed token")
    return scores


def _check_finite(losses: Tensor) -> None:
    if not losses.isfinite().all():
        raise ValueError("the loss is not finite on some tokens; give padding a loss of zero")
