"""The fixed table from a token to its candidate experts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quadroute.routers.latin.cells import latin_cells, random_cells
from quadroute.routers.latin.packing import pack
from quadroute.routers.latin.vocabulary import token_shares
from quadroute.routers.scoring import look_up

_HASHED_CELLS = 2**14


class CellTable(nn.Module):
    """Token id v owns the rows `starts[v]:starts[v + 1]` of `cells`, and its position picks among them.

    The rows after `starts[-1]` are whole Latin columns, for keys that `starts` does not cover.
    A token is spread until no row holds more than `row_load` of an expert's mean load.
    """

    starts: Tensor
    cells: Tensor

    def __init__(
        self,
        num_experts: int,
        size: int,
        *,
        top_k: int,
        token_counts: Any = None,
        seed: int | None = None,
        row_load: float = float("inf"),
        design: str = "latin",
    ) -> None:
        super().__init__()
        rng = np.random.default_rng(int(torch.randint(2**31, (), device="cpu")) if seed is None else seed)
        cells = latin_cells(num_experts, size) if design == "latin" else random_cells(num_experts, size, rng)
        shares = np.zeros(0) if token_counts is None else token_shares(token_counts)
        spread = np.maximum(np.ceil(shares * num_experts / (top_k * row_load)), 1).astype(np.int64)
        owned = pack(np.repeat(shares / spread, spread), cells, top_k, rng) if len(shares) else cells[0, :0]
        hashed = rng.permutation(cells)[: _HASHED_CELLS // num_experts].reshape(-1, size)
        names = rng.permutation(num_experts)
        self._tables = {"starts": np.r_[0, spread.cumsum()], "cells": names[np.concatenate([owned, hashed])]}
        for name, table in self._tables.items():
            self.register_buffer(name, torch.tensor(table, dtype=torch.int32))
        self._note_spread()

    def reset_parameters(self) -> None:
        for name, table in self._tables.items():
            self.get_buffer(name).copy_(torch.from_numpy(table))

    def forward(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """(T, size) candidates."""
        return look_up(self.starts, self.cells, ids, positions)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # A saved table replaces this one whole, so loading needs neither the seed nor the counts.
        for name in self._tables:
            saved, own = state.get(prefix + name), self.get_buffer(name)
            if saved is not None and saved.shape[1:] == own.shape[1:]:
                self._tables[name] = saved.cpu().numpy().copy()
                if saved.shape != own.shape:
                    setattr(self, name, own.new_empty(saved.shape))
        self._note_spread()
        super()._load_from_state_dict(state, prefix, *args)

    def _note_spread(self) -> None:
        self.spreads = bool(self._tables["starts"][-1] >= len(self._tables["starts"]))
