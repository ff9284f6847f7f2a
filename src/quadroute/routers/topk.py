"""The standard learned routers: pick the best-scored experts, and balance by a loss or by a bias."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from quadroute.routers.hashing import LOW_BITS, scramble
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice, count_load
from quadroute.routers.seats.seats import PER_MILLE, per_mille
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_range

_RATES = {"aux-loss": 0.01, "loss-free": 0.001, "quantile": 1.0, "none": 0.0}


class TopKRouter(LinearRouter):
    """Top-k of softmax or sigmoid scores.

    `balance` is "aux-loss" (Switch's loss, times `rate`), "loss-free" (a bias moved by `rate` a step),
    "quantile" (a bias moved `rate` of the way to the one that would have evened the batch) or "none".
    `noise` is the half-width of uniform noise on the logits, and with a `capacity_factor` the picks past
    an expert's capacity are dropped; both apply in training only. Weights are renormalised if `top_k` > 1.
    """

    updates: Tensor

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
        check_choice("balance", balance, _RATES)
        self.score, self.method, self.rate = score, balance, _RATES[balance] if rate is None else rate
        self.z_loss, self.noise, self.capacity_factor = z_loss, noise, capacity_factor
        for name in ("rate", "z_loss", "noise"):
            check_range(name, getattr(self, name), 0)
        if balance == "quantile":
            check_range("rate, for quantile balancing,", self.rate, 0, 1)
        if capacity_factor is not None:
            check_range("capacity_factor", capacity_factor, 0.001, 1e6)
        self.biased = balance in ("loss-free", "quantile")
        self.needs_updates = self.biased or noise > 0
        self.register_buffer("updates", torch.empty((), dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.updates.zero_()

    def route(self, tokens: Tokens) -> Choice:
        logits = self.logits(tokens.x)
        if self.training and self.noise:
            logits = logits + self.noise * self._uniform(tokens)
        logs = logits if self.score == "softmax" else logsigmoid(logits)
        probabilities = logs.softmax(-1)
        scores = probabilities if self.score == "softmax" else logs.exp()
        experts = (scores + self.bias if self.biased else logs).detach().topk(self.top_k).indices
        # Renormalising a single weight would leave the router with no gradient.
        weights = scores.gather(1, experts) if self.top_k == 1 else logs.gather(1, experts).softmax(-1)
        experts = tokens.without_padding(experts)
        loss = self._loss(logits, probabilities, experts, tokens)
        signal = (
            self._even_bias(scores.detach(), tokens) if self.training and self.method == "quantile" else None
        )
        if not self.training or self.capacity_factor is None:
            return Choice(experts, weights, loss, probabilities=probabilities, signal=signal)
        seated = self._within_capacity(experts, tokens)
        dropped = tokens.mean((seated < 0).float().mean(-1))
        capacity = min(len(experts), self._capacity(len(experts)))
        return Choice(seated, weights, loss, capacity, probabilities, signal=signal, dropped=dropped)

    def balance(self, load: Tensor, signal: Tensor) -> None:
        seen = load.sum() > 0
        self.updates += seen
        if self.method == "loss-free":
            self.nudge_bias(load, self.rate)
        if self.method == "quantile":
            target = signal * self.top_k / load.sum().clamp(min=1)
            step = target - target.mean() - self.bias
            # One overflowed batch, which a gradient scaler skips, must not spoil the bias for good.
            self.bias += self.rate * step.where(seen & step.isfinite(), 0)

    def _uniform(self, tokens: Tokens) -> Tensor:
        """Noise from the update, row, rank and expert, so that padding and recomputation cannot move it."""
        rows = torch.arange(tokens.rows, device=tokens.x.device)[:, None].expand(-1, tokens.length).flatten()
        token = scramble(scramble(scramble(self.updates) + rows) + tokens.ranks)
        return (
            scramble(token[:, None] + torch.arange(self.num_experts, device=token.device)) * (2 / LOW_BITS)
            - 1
        )

    def _loss(self, logits: Tensor, probabilities: Tensor, experts: Tensor, tokens: Tokens) -> Tensor:
        loss = logits.new_zeros(())
        if self.method == "aux-loss":
            load = count_load(experts, self.num_experts)
            shares = load / load.sum().clamp(min=1)
            loss = self.rate * self.num_experts * (shares * tokens.mean(probabilities)).sum()
        if self.z_loss:
            loss = loss + self.z_loss * tokens.mean(logits.logsumexp(-1).square())
        return loss

    def _even_bias(self, scores: Tensor, tokens: Tokens) -> Tensor:
        """The bias at which each expert would have had its share, times the token count for averaging."""
        if self.top_k == self.num_experts or not len(scores):
            return torch.zeros_like(self.bias)
        bar = (scores + self.bias).topk(self.top_k + 1).values[:, -2:].mean(-1, keepdim=True)
        margins = scores - bar
        if tokens.mask is not None:
            margins = margins.where(tokens.mask[:, None], torch.finfo(margins.dtype).min)
        best = margins.topk(len(scores) * self.top_k // self.num_experts + 1, dim=0).values
        share = tokens.count * self.top_k // self.num_experts
        return -best.index_select(0, share[None])[0] * tokens.count

    def _capacity(self, count: Any) -> Any:
        return -(-count * self.top_k * per_mille(self.capacity_factor or 0) // (self.num_experts * PER_MILLE))

    def _within_capacity(self, experts: Tensor, tokens: Tokens) -> Tensor:
        order = tokens.order
        queue, places = experts[order].flatten().sort(stable=True)
        ahead = torch.arange(len(queue), device=queue.device) - torch.searchsorted(queue, queue)
        kept = queue.where(ahead < self._capacity(tokens.count), -1)
        return experts.index_copy(0, order, kept.scatter(0, places, kept).view_as(experts))
