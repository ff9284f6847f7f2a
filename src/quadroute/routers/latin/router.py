"""Routing among a few candidates that orthogonal Latin squares give each token, with a seat for everyone."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from quadroute.routers.latin.frequent import FrequentIds
from quadroute.routers.latin.table import CellTable
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice, count_load
from quadroute.routers.seats import Seats
from quadroute.routers.seats.layout import MAX_CANDIDATES
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_range

# Logits are this times x @ weight.T. A router that learns more slowly than its experts trains a better model.
LOGIT_SCALE = 0.25
_AVERAGE_RATE = 0.1
_LEAST_LOAD = 1e-3
_ROW_LOAD = 0.5


class LatinRouter(LinearRouter):
    """A causal router that never drops a token, and in training never passes a fixed capacity.

    A token's `key` names a cell of orthogonal Latin squares, which names its `candidates`. It picks the best
    `top_k` by `logit - tau * log(load) + bias`, with `prior` more for the cell's first `top_k`. In training
    it then takes seats, of which each expert has about `capacity_factor` times its even share.
    `seats=False` and `design="random"` are for ablations.
    """

    log_load: Tensor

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
        prior: float = 2.0,
        seats: bool = True,
        design: Literal["latin", "random"] = "latin",
    ) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        size = min(top_k + 1, num_experts) if candidates is None else candidates
        check_range(f"candidates, with top_k={top_k},", size, top_k, min(num_experts, MAX_CANDIDATES))
        check_choice("key", key, ("token", "position"))
        check_choice("design", design, ("latin", "random"))
        for name, value in (("tau", tau), ("bias_rate", bias_rate), ("prior", prior)):
            check_range(name, value, 0, 100)
        self.candidates, self.key, self.tau, self.bias_rate, self.prior = size, key, tau, bias_rate, prior
        self.needs_updates = bool(tau or bias_rate) or (key == "token" and token_counts is None)
        counts = token_counts if key == "token" else None
        self.table = CellTable(
            num_experts, size, top_k=top_k, token_counts=counts, seed=seed, row_load=_ROW_LOAD, design=design
        )
        self.frequent = FrequentIds(num_experts, top_k)
        self.seats = Seats(num_experts, top_k, capacity_factor=capacity_factor) if seats else None
        self.register_buffer("log_load", torch.empty(num_experts, dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_upgrade_state)
        self.register_load_state_dict_post_hook(LatinRouter._note_use_of_positions)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.log_load.zero_()
        self.uses_positions = self.key == "position" or self.table.spreads

    @property
    def capacity_factor(self) -> float | None:
        return self.seats.capacity_factor if self.seats else None

    def recorded_options(self) -> dict[str, Any]:
        own = {"candidates": self.candidates, "key": self.key, "tau": self.tau, "prior": self.prior}
        return super().recorded_options() | own

    def route(self, tokens: Tokens) -> Choice:
        if self.key == "position":
            candidates = self.table.row(tokens.positions)
        else:
            spread = self.frequent.spread(tokens.ids) if self._learns_counts else None
            candidates = self.table(tokens.ids, tokens.positions, spread)
        products = self.logits(tokens.x)
        logits = LOGIT_SCALE * products.gather(1, candidates)
        scores = logits.detach() + self.bias.sub(self.log_load, alpha=self.tau)[candidates]
        scores[:, : self.top_k] += self.prior
        best = candidates.gather(1, scores.argsort(descending=True, stable=True)[:, : self.top_k])

        seating = self.seats(scores, candidates, tokens) if self.training and self.seats else None
        experts = seating.experts if seating else best
        picked = LOGIT_SCALE * products.gather(1, experts.clamp(min=0))
        if self.top_k > 1:
            weights = picked.softmax(1)
        else:
            # One expert weighs its probability among the candidates, which a forced expert joins.
            joining = [picked.where(seating.forced[:, None], -torch.inf)] if seating else []
            weights = (picked - torch.cat([logits, *joining], 1).logsumexp(1, keepdim=True)).exp()

        if self.training and self._learns_counts:
            weights = self.frequent.count(weights, tokens)
        return Choice(
            experts,
            weights,
            capacity=seating.capacity if seating else None,
            probabilities=logits.softmax(1),
            candidates=candidates,
            # Seats even out the load whatever the router wants, so the state follows the load without them.
            signal=count_load(tokens.without_padding(best), self.num_experts) if seating else None,
            forced=tokens.mean(seating.forced.float()) if seating else None,
        )

    def balance(self, load: Tensor, signal: Tensor) -> None:
        mean = signal.mean()
        average = self.log_load.exp().lerp((signal / mean).float() + _LEAST_LOAD, _AVERAGE_RATE)
        self.log_load.copy_(average.log().where(mean > 0, self.log_load))
        self.nudge_bias(signal, self.bias_rate)
        if self._learns_counts:
            self.frequent.update()

    def train(self, mode: bool = True) -> Self:
        # Only eval mode asks, and finding out makes a GPU's host wait.
        if not mode:
            self._note_use_of_positions()
        return super().train(mode)

    @property
    def _learns_counts(self) -> bool:
        return self.key == "token" and not self.table.counted_ids

    def _note_use_of_positions(self, *_: object) -> None:
        self.uses_positions = self.key == "position" or self.table.spreads or self.frequent.spreads_any()


def _upgrade_state(router: LatinRouter, state: dict[str, Any], prefix: str, *_: object) -> None:
    """The first release learned no shares."""
    if (starts := state.get(prefix + "table.starts")) is not None and starts.ndim == 1:
        state[prefix + "frequent.shares"] = torch.zeros_like(router.frequent.shares, device=starts.device)
