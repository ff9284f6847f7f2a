"""The standard learned routers: pick the best-scored experts, and balance by a loss or by a bias."""

from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import logsigmoid

from quadroute.routers.balancers import BALANCERS
from quadroute.routers.integer_hash import LOW_BITS, scramble
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice
from quadroute.routers.seats.layout import even_share, per_mille
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_range


class TopKRouter(LinearRouter):
    """Top-k of softmax or sigmoid scores.

    `balance` is "aux-loss" (Switch's loss, times `rate`), "loss-free" (a bias moved by `rate` a step),
    "quantile" (a bias moved `rate` of the way to the one that would have evened the batch) or "none".
    `noise` is the half-width of uniform noise on the logits, and with a `capacity_factor` the picks past
    an expert's capacity are dropped; both apply in training only. Weights are renormalised if `top_k` > 1.
    """

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int = 1,
        *,
        score: Literal["softmax", "sigmoid"] = "softmax",
        balance: Literal["aux-loss", "loss-free", "quantile", "none"] = "aux-loss",
        rate: float | None = None,
        z_loss: float = 0.0,
        noise: float = 0.0,
        capacity_factor: float | None = None,
    ) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        check_choice("score", score, ("softmax", "sigmoid"))
        check_choice("balance", balance, BALANCERS)
        check_range("z_loss", z_loss, 0)
        check_range("noise", noise, 0)
        if capacity_factor is not None:
            check_range("capacity_factor", capacity_factor, 0.001, 1e6)
        self.score, self.z_loss, self.noise, self.capacity_factor = score, z_loss, noise, capacity_factor
        self.balancer = BALANCERS[balance]() if rate is None else BALANCERS[balance](rate)
        self.needs_updates = self.balancer.moves_bias
        self.register_load_state_dict_pre_hook(_upgrade_state)
        self.reset_parameters()

    def recorded_options(self) -> dict[str, Any]:
        return super().recorded_options() | {"score": self.score, "balance": self.balancer.name}

    def route(self, tokens: Tokens) -> Choice:
        logits = self.logits(tokens.x)
        if self.training and self.noise:
            logits = logits + self.noise * self._uniform(tokens)
        logs = logits if self.score == "softmax" else logsigmoid(logits)
        probabilities = logs.softmax(-1)
        scores = probabilities if self.score == "softmax" else logs.exp()
        experts = (scores + self.bias if self.balancer.moves_bias else logs).detach().topk(self.top_k).indices
        # Renormalising a single weight would leave the router with no gradient.
        weights = scores.gather(1, experts) if self.top_k == 1 else logs.gather(1, experts).softmax(-1)

        loss = self.balancer.loss(probabilities, experts, tokens)
        if self.z_loss:
            loss = loss + self.z_loss * tokens.mean(logits.logsumexp(-1).square())
        signal = self.balancer.signal(scores.detach(), self.bias, experts, tokens) if self.training else None
        capacity = None
        if self.training and self.capacity_factor is not None:
            experts, capacity = self._drop_past_capacity(experts, tokens, per_mille(self.capacity_factor))
        return Choice(experts, weights, loss, capacity=capacity, probabilities=probabilities, signal=signal)

    def balance(self, load: Tensor, signal: Tensor) -> None:
        self.balancer.update(self.bias, signal)

    def _uniform(self, tokens: Tokens) -> Tensor:
        """One random draw, hashed with each token's place among the real ones, so padding cannot move it."""
        device = tokens.x.device
        # Processes often share a seed.
        process = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        draw = scramble(torch.randint(LOW_BITS, (), device=device) + process)
        rows = torch.arange(tokens.rows, device=device)[:, None].expand(-1, tokens.length).flatten()
        token = scramble(scramble(draw + rows) + tokens.ranks)
        return scramble(token[:, None] + torch.arange(self.num_experts, device=device)) * (2 / LOW_BITS) - 1

    def _drop_past_capacity(self, experts: Tensor, tokens: Tokens, factor: int) -> tuple[Tensor, int]:
        """The experts, with -1 for each one's latest picks, and the capacity for the input's shape."""
        order, count = tokens.order, experts.shape[0]
        queue, places = experts[order].flatten().sort(stable=True)
        ahead = torch.arange(queue.shape[0], device=queue.device) - torch.searchsorted(queue, queue)
        kept = queue.where(ahead < even_share(tokens.count, self.top_k, self.num_experts, factor), -1)
        experts = experts.index_copy(0, order, kept.scatter(0, places, kept).view_as(experts))
        return experts, min(count, even_share(count, self.top_k, self.num_experts, factor))


def _upgrade_state(router: TopKRouter, state: dict[str, Any], prefix: str, *_: object) -> None:
    """The first release saved a count of updates, which only seeded its noise."""
    state.pop(prefix + "updates", None)
