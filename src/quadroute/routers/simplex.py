"""Routing by an exact simplex QP for each token, so that easy tokens use fewer experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, normalize

from quadroute.qp import solve
from quadroute.routers.latin.table import CellTable
from quadroute.routers.linear import LinearRouter
from quadroute.routers.routing import Choice
from quadroute.routers.tokens import Tokens
from quadroute.runtime.errors import check_range

_SCALE_RATE = 0.1
_LOG_SCALE_LIMIT = 7.0


class SimplexRouter(LinearRouter):
    """Weights minimise `1/2 w'Aw - b'w` on the simplex, over a token's `top_k` best-scored experts.

    b is the standardised logits plus the balancing bias, times a scale that `update_balance` moves toward
    `mean_active` experts a token. Given token ids, the experts of the token's Latin cell get `prior` more.
    A has a unit diagonal, and off it `overlap` times the cosine of two experts' router rows.
    """

    log_scale: Tensor

    def __init__(
        self,
        dim: int,
        num_experts: int,
        top_k: int = 2,
        *,
        mean_active: float | None = None,
        overlap: float = 0.0,
        prior: float = 4.0,
        bias_rate: float = 0.01,
        token_counts: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        self.mean_active = (1 + top_k) / 2 if mean_active is None else mean_active
        check_range(f"mean_active, with top_k={top_k},", self.mean_active, 1, top_k)
        check_range("overlap", overlap, 0, 0.99)
        check_range("prior", prior, 0)
        check_range("bias_rate", bias_rate, 0)
        self.overlap, self.prior, self.bias_rate, self.needs_updates = overlap, prior, bias_rate, True
        self.table = CellTable(num_experts, top_k, top_k=top_k, token_counts=token_counts, seed=seed)
        self.register_buffer("log_scale", torch.empty((), dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.log_scale.zero_()

    def recorded_options(self) -> dict[str, Any]:
        return super().recorded_options() | {"overlap": self.overlap, "prior": self.prior}

    def route(self, tokens: Tokens) -> Choice:
        with torch.autocast(tokens.x.device.type, enabled=False):
            scores = layer_norm(
                self.logits(tokens.x), (self.num_experts,), torch.ones_like(self.bias), self.bias
            )
            if tokens.given_ids is not None:
                cell = self.table(tokens.ids)
                scores.scatter_add_(1, cell, torch.full_like(cell, self.prior, dtype=scores.dtype))
            best, experts = scores.topk(self.top_k)
            b = (best - best[:, :1].detach()) * self.log_scale.exp()
            weights = self._solve(experts, b) if self.overlap else _sparsemax(b)
            if self.top_k == 1:
                # The only weight is always 1, so it borrows the gradient of its log-probability.
                chosen = scores.log_softmax(-1).gather(1, experts)
                weights = weights + (chosen - chosen.detach())
        return Choice(
            experts.where(weights != 0, -1),
            weights,
            probabilities=scores.softmax(-1),
            signal=tokens.count.expand(self.num_experts),
        )

    def balance(self, load: Tensor, signal: Tensor) -> None:
        count = signal[0]
        excess = (load.sum() - self.mean_active * count) / (self.mean_active * count).clamp(min=1)
        self.log_scale.add_(_SCALE_RATE * excess).clamp_(-_LOG_SCALE_LIMIT, _LOG_SCALE_LIMIT)
        self.nudge_bias(load, self.bias_rate)

    def _solve(self, experts: Tensor, b: Tensor) -> Tensor:
        rows = normalize(self.weight.detach().float(), dim=1)
        cosines = rows @ rows.T
        cosines = (cosines + cosines.T) / 2
        identity = torch.eye(self.top_k, dtype=torch.float32, device=experts.device)
        A = identity.lerp(cosines[experts[:, :, None], experts[:, None]], self.overlap)
        return solve(A, b, simplex=True, check=False).x


def _sparsemax(descending: Tensor) -> Tensor:
    """The minimum where A is the identity: each score's excess over the level at which those sum to one."""
    sizes = torch.arange(1, descending.shape[1] + 1, device=descending.device)
    level = ((descending.cumsum(1) - 1) / sizes).max(1, keepdim=True).values
    return (descending - level).relu()
