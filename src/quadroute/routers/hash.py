"""Routing by a fixed table, with nothing learned (Roller et al., 2021)."""

from typing import Any

import torch

from quadroute.routers.base import Router
from quadroute.routers.latin.table import CellTable
from quadroute.routers.routing import Choice
from quadroute.routers.tokens import Tokens


class HashRouter(Router):
    """Each token id has `top_k` experts of equal weight: at random, or evening out `token_counts`."""

    def __init__(
        self, dim: int, num_experts: int, top_k: int = 1, *, token_counts: Any = None, seed: int | None = None
    ) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        self.table = CellTable(num_experts, top_k, top_k=top_k, token_counts=token_counts, seed=seed)

    def route(self, tokens: Tokens) -> Choice:
        experts = self.table(tokens.ids)
        return Choice(experts, torch.full_like(experts, 1 / self.top_k, dtype=torch.float32))
