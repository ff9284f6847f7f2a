"""Routing among a few candidates that orthogonal Latin squares give each token, with a seat for everyone."""

from typing import Any, Literal

import torch
from torch import Tensor

from quadroute.latin.seats import MAX_CANDIDATES, SCORE_UNIT, per_mille, seat, seat_count
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice, count_load
from quadroute.routers.table import CellTable
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_range


class LatinRouter(LinearRouter):
    average: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int = 1,
        *,
        candidates: int | None = None,
        key: Literal["token", "position"] = "token",
        seed: int | None = None,
        token_counts: Any = None,
        capacity_factor: float = 1.1,
        tau: float = 1.0,
        bias_rate: float = 0.01,
        seats: bool = True,
        design: Literal["latin", "random"] = "latin",
    ) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        size = min(top_k + 1, num_experts) if candidates is None else candidates
        check_range(f"candidates, with top_k={top_k},", size, top_k, min(num_experts, MAX_CANDIDATES))
        check_choice("key", key, ("token", "position"))
        check_choice("design", design, ("latin", "random"))
        check_range("capacity_factor", capacity_factor, 1, 1e6)
        check_range("tau", tau, 0)
        check_range("bias_rate", bias_rate, 0)
        self.candidates, self.key, self.capacity_factor = size, key, capacity_factor
        self.tau, self.bias_rate, self.seats = tau, bias_rate, seats
        self.needs_updates = bool(tau or bias_rate)
        counts = token_counts if key == "token" else None
        self.table = CellTable(
            num_experts, size, top_k=top_k, token_counts=counts, seed=seed, row_load=0.5, design=design
        )
        self.register_buffer("average", torch.empty(num_experts, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.average.fill_(1)

    @property
    def uses_positions(self) -> bool:  # type: ignore[override]
        return self.key == "position" or self.table.spreads

    @property
    def flops_per_token(self) -> int:
        return 2 * self.dim * self.candidates

    def route(self, tokens: Tokens) -> Choice:
        if self.key == "position":
            candidates = self.table.cells[tokens.positions % len(self.table.cells)]
        else:
            candidates = self.table(tokens.ids, tokens.positions)
        listed, logits = candidates.long(), self.logits(tokens.x)
        scores = (logits.detach() + self.bias - self.tau * (self.average + 1e-3).log()).gather(1, listed)
        experts = tokens.without_padding(listed.gather(1, scores.topk(self.top_k).indices))
        wanted, capacity = count_load(experts, self.num_experts), None
        if self.training and self.seats:
            factor = per_mille(self.capacity_factor)
            queue = (None, None) if tokens.mask is None else (tokens.order, tokens.count)
            experts, _ = seat(
                scores,
                candidates,
                *queue,
                tokens.rows,
                self.top_k,
                self.num_experts,
                factor,
                2 * SCORE_UNIT,
                0,
            )
            capacity = min(len(scores), seat_count(len(scores), self.top_k, self.num_experts, factor))
        off = (experts[:, :, None] != listed[:, None]).all(-1)
        picked, offered = logits.gather(1, experts.clamp(min=0)), logits.gather(1, listed)
        if self.top_k == 1:
            weights = (
                picked - torch.cat([offered, picked.where(off, -torch.inf)], 1).logsumexp(1, True)
            ).exp()
        else:
            weights = picked.softmax(-1)
        forced = tokens.mean(off.any(-1).float())
        return Choice(experts, weights, None, capacity, offered.softmax(-1), candidates, wanted, forced)

    def balance(self, load: Tensor, signal: Tensor) -> None:
        mean = signal.mean()
        self.average += 0.1 * (signal / mean - self.average).where(mean > 0, 0)
        self.nudge_bias(signal, self.bias_rate)
