"""Learn which ids are frequent, for a table that was given no counts, and spread them."""

import torch
from torch import Tensor, nn

from quadroute.routers.routing import count_load
from quadroute.routers.tally import Tally
from quadroute.routers.tokens import Tokens

_BUCKETS = 2**14
_MEMORY = 2**16  # tokens
# Of an expert's mean load. Hashed rows fall on experts at random, so they must be lighter than packed ones.
_ROW_LOAD = 1 / 16


class FrequentIds(nn.Module):
    """`shares` is a moving average of the share of the text that the ids of each bucket make up."""

    shares: Tensor

    def __init__(self, num_experts: int, top_k: int) -> None:
        super().__init__()
        # A bucket of rare ids alone is never spread.
        self._row_share = max(_ROW_LOAD * top_k / num_experts, 4 / _BUCKETS)
        self.tally = Tally(_BUCKETS)
        self.register_buffer("shares", torch.zeros(_BUCKETS, dtype=torch.float32))

    def reset_parameters(self) -> None:
        self.shares.zero_()

    def spreads_any(self) -> bool:
        return not self.shares.is_meta and bool(self.shares.max() > self._row_share)

    def spread(self, ids: Tensor) -> Tensor:
        """Each id's number of rows. It is a power of two, so that a drifting share seldom moves a route."""
        needed = self.shares[ids % _BUCKETS] / self._row_share
        return needed.log2().ceil().exp2().long().clamp(min=1)

    def count(self, weights: Tensor, tokens: Tokens) -> Tensor:
        """`weights`, whose backward pass counts the real tokens' ids."""
        buckets = tokens.without_padding(tokens.ids[:, None] % _BUCKETS)
        return self.tally(weights, count_load(buckets, _BUCKETS))

    def update(self) -> None:
        counts = self.tally.take()
        tokens = counts.sum()
        self.shares.lerp_((counts / tokens.clamp(min=1)).float(), -torch.expm1(-tokens / _MEMORY).float())
