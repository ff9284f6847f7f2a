"""The fixed table from a token to its candidate experts."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from quadroute._compat import assert_on_device
from quadroute.routers.latin.cells import latin_cells, random_cells
from quadroute.routers.latin.look_up import look_up
from quadroute.routers.latin.packing import pack
from quadroute.routers.latin.vocabulary import token_shares
from quadroute.routers.state import from_digits, to_digits
from quadroute.runtime.errors import InputError

_HASHED_CELLS = 2**14


class CellTable(nn.Module):
    """A counted id v owns the rows `starts[v]:starts[v + 1]` of `cells`, and its position picks among them.

    It is spread until no row holds more than `row_load` of an expert's mean load. The rows after `starts[-1]`
    are whole Latin columns, which other ids are hashed to. Both buffers hold digits, as `state.py` describes.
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
        rows = rng.permutation(num_experts)[np.concatenate([owned, hashed])]
        self.num_experts, self.design, self._hashed_rows = num_experts, design, len(hashed)
        # Kept on the host, for `reset_parameters`.
        self._digits = {"starts": to_digits(np.r_[0, spread.cumsum()]), "cells": to_digits(rows)}
        for name, digits in self._digits.items():
            self.register_buffer(name, torch.empty(digits.shape, dtype=digits.dtype))
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(CellTable._adopt_state)

    def reset_parameters(self) -> None:
        for name, digits in self._digits.items():
            self.get_buffer(name).copy_(digits)

    @property
    def counted_ids(self) -> int:
        return len(self.starts) - 1

    @property
    def spreads(self) -> bool:
        """Whether any counted id has several rows."""
        return len(self.cells) - self._hashed_rows > self.counted_ids

    def forward(self, ids: Tensor, positions: Tensor | None = None, spread: Tensor | None = None) -> Tensor:
        """(T, size) candidates. An id that was not counted has `spread` of the hashed rows, or one."""
        positions = torch.zeros_like(ids) if positions is None else positions
        spread = torch.ones_like(ids) if spread is None else spread
        return self._checked(look_up(self.starts, self.cells, ids, positions, spread, self._hashed_rows))

    def row(self, numbers: Tensor) -> Tensor:
        """(T, size) candidates, from rows that are numbered round and round."""
        return self._checked(from_digits(self.cells[numbers % len(self.cells)]))

    def _checked(self, experts: Tensor) -> Tensor:
        assert_on_device(
            (experts.clamp(0, self.num_experts - 1) == experts).all(),
            "the router's table is not filled; after to_empty(), call reset_parameters() or load a state",
        )
        return experts

    def _adopt_state(self, state: dict[str, Any], prefix: str, *_: object) -> None:
        """A saved table replaces this one whole, so loading needs neither the seed nor the counts."""
        saved = {name: state[prefix + name] for name in self._digits if prefix + name in state}
        if not saved:
            return
        tables = self._digits | saved
        starts, cells = _whole_numbers(tables["starts"], ndim=1), _whole_numbers(tables["cells"], ndim=2)
        if cells.ndim != 2 or cells.shape[1] != self.cells.shape[1]:
            shape = tuple(cells.shape)
            raise InputError(f"{prefix}cells has shape {shape}, not {self.cells.shape[1]} candidates a row")
        if not (self._are_starts(starts, len(cells)) and self._are_cells(cells)):
            raise InputError(
                f"{prefix}cells and starts are no table of {self.num_experts} experts: they are for another "
                "number, or were rounded, or were averaged with another table"
            )
        self._digits = {"starts": to_digits(starts.numpy()), "cells": to_digits(cells.numpy())}
        for name, value in saved.items():
            state[prefix + name] = self._digits[name].to(value.device, copy=True)
            if self.get_buffer(name).shape != self._digits[name].shape:
                setattr(self, name, self.get_buffer(name).new_empty(self._digits[name].shape))

    def _are_starts(self, starts: Tensor, rows: int) -> bool:
        ends = starts[:1].tolist() + starts[-1:].tolist() if starts.ndim == 1 else None
        return ends == [0, rows - self._hashed_rows] and bool((starts.diff() > 0).all())

    def _are_cells(self, cells: Tensor) -> bool:
        if cells.min() < 0 or cells.max() >= self.num_experts or (cells.sort().values.diff() == 0).any():
            return False
        leaders = cells[-self._hashed_rows :, 0].bincount(minlength=self.num_experts)
        return bool(leaders.min() == leaders.max())


def _whole_numbers(saved: Tensor, *, ndim: int) -> Tensor:
    """A table from its digits or, as the first release wrote it, from plain integers. -1 marks damage."""
    saved = saved.detach().cpu().double()
    is_whole = (saved - saved.round()).abs() < 0.25
    if saved.ndim == ndim + 1 and saved.numel():
        return from_digits(saved).where(is_whole.all(-1), -1)
    return saved.round().long().where(is_whole, -1)
