"""Read which tokens are real, and their positions, from any attention mask that transformers takes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

# Masks that are added to the scores block with -1e4, -1e9, the lowest float or -inf.
_BLOCKED = -1e3


def read_mask(mask: Any, inputs: Tensor, cached: int | Tensor) -> tuple[Tensor | None, Tensor]:
    """Whether each new token is real (None if all are), and the number of real tokens before it.

    `inputs` is (batch, length, ...), and follows `cached` earlier tokens.
    """
    rows, length = inputs.shape[:2]
    if isinstance(mask, Mapping):  # a mask for each kind of layer
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if mask is None:
        return None, torch.arange(length, device=inputs.device) + cached
    if len(mask.shape) == 2:  # this covers the cached tokens too
        return mask[:, -length:] != 0, (mask != 0).cumsum(1)[:, -length:] - 1
    if len(mask.shape) != 4:
        raise ValueError(f"attention_mask must have 2 or 4 dimensions, got shape {tuple(mask.shape)}")
    queries, keys = (torch.arange(count, device=inputs.device) for count in (length, mask.shape[-1]))
    # A static cache has spare keys after the new tokens, and a sliding one has dropped its oldest.
    first_new_key = torch.as_tensor(cached, device=inputs.device).clamp(max=len(keys) - length)
    real = _attends(mask, rows, queries, queries + first_new_key)
    last_query = torch.full_like(keys, length - 1)
    earlier = _attends(mask, rows, last_query, keys) & (keys < first_new_key)
    return real, (cached - first_new_key) + earlier.sum(1, keepdim=True) + real.cumsum(1) - 1


def _attends(mask: Tensor | BlockMask, rows: int, queries: Tensor, keys: Tensor) -> Tensor:
    """(rows, pairs): whether each query may attend to its key. Padding may not attend to itself."""
    if isinstance(mask, BlockMask):
        row = torch.arange(rows, device=keys.device)[:, None]
        return mask.mask_mod(row, torch.zeros_like(row), queries, keys).expand(rows, -1)
    # One row of the mask may stand for all queries.
    entries = mask[:, 0, queries % mask.shape[2], keys].expand(rows, -1)
    return entries > _BLOCKED if entries.is_floating_point() else entries != 0
