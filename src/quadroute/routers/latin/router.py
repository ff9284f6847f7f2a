"""Routing among a few candidates that orthogonal Latin squares give each token, with a seat for everyone."""

import warnings
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from quadroute.routers.latin.table import CellTable
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice
from quadroute.routers.scoring import Weigh, score_candidates, weigh
from quadroute.routers.seats.seats import MAX_CANDIDATES, per_mille, seat, seat_count
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_choice, check_range

_AVERAGE_RATE = 0.1
_LEAST_LOAD = 1e-3
_FEW_SPARE_SEATS = 4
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
        check_range("capacity_factor", capacity_factor, 1, 1e4)
        for name, value in (("tau", tau), ("bias_rate", bias_rate), ("prior", prior)):
            check_range(name, value, 0, 100)
        self.candidates, self.key, self.capacity_factor = size, key, capacity_factor
        self.tau, self.bias_rate, self.prior, self.seats = tau, bias_rate, prior, seats
        self.needs_updates = bool(tau or bias_rate)
        self._warned_of_seats = False
        counts = token_counts if key == "token" else None
        self.table = CellTable(
            num_experts, size, top_k=top_k, token_counts=counts, seed=seed, row_load=_ROW_LOAD, design=design
        )
        self.register_buffer("log_load", torch.empty(num_experts, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.log_load.zero_()

    @property
    def uses_positions(self) -> bool:  # type: ignore[override]
        return self.key == "position" or self.table.spreads

    @property
    def flops_per_token(self) -> int:
        return 2 * self.dim * self.candidates

    def route(self, tokens: Tokens) -> Choice:
        x, weight, mask, table = tokens.x, self.weight, tokens.mask, self.table
        ids = tokens.ids if self.key == "token" else None
        # Without padding, the kernel counts positions itself.
        positions = tokens.positions if mask is not None and self.uses_positions else tokens.given_positions
        correction = self.bias.sub(self.log_load, alpha=self.tau)
        candidates, logits, scores, experts, wanted = score_candidates(
            x.detach(), weight.detach(), correction, table.starts, table.cells, ids, positions, mask,
            tokens.length, self.top_k, self.prior,
        )  # fmt: skip
        weigher = partial(Weigh.apply if torch.is_grad_enabled() else weigh, x, weight, candidates, logits)
        if not (self.training and self.seats):
            weights, probabilities, _ = weigher(experts)
            return Choice(experts, weights, probabilities=probabilities, candidates=candidates, load=wanted)
        experts, load, capacity = self.take_seats(scores, candidates, tokens)
        weights, probabilities, forced = weigher(experts)
        forced = forced / (max(x.shape[0], 1) if mask is None else tokens.count.clamp(min=1))
        return Choice(experts, weights, None, capacity, probabilities, candidates, wanted, forced, load=load)

    def balance(self, load: Tensor, signal: Tensor) -> None:
        # Seats even out `load` whatever the router wants, so the state follows the loads without them.
        mean = signal.mean()
        average = self.log_load.exp().lerp((signal / mean).float() + _LEAST_LOAD, _AVERAGE_RATE)
        self.log_load.copy_(average.log().where(mean > 0, self.log_load))
        self.nudge_bias(signal, self.bias_rate)

    def take_seats(self, scores: Tensor, candidates: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, int]:
        """Seat tokens among any (T, C) `candidates`. Returns their experts, the loads and the capacity."""
        count, sizes = scores.shape[0], (self.top_k, self.num_experts, per_mille(self.capacity_factor))
        queue = (None, None) if tokens.mask is None else (tokens.order, tokens.count)
        experts, load = seat(scores, candidates, *queue, tokens.rows, *sizes)
        capacity = min(count, seat_count(count, *sizes))
        if not torch.compiler.is_compiling() and not self._warned_of_seats and capacity < count:
            self._check_spare_seats(count, capacity)
        return experts, load, capacity

    def _check_spare_seats(self, count: int, capacity: int) -> None:
        share = count * self.top_k / self.num_experts
        if capacity - share <= _FEW_SPARE_SEATS - 1:
            self._warned_of_seats = True
            warnings.warn(
                f"{count} tokens leave each of {self.num_experts} experts {capacity - share:.0f} spare "
                "seats, so many are forced off their candidates; use larger batches or "
                f"capacity_factor={1 + _FEW_SPARE_SEATS / share:.2f}",
                stacklevel=1,
            )
