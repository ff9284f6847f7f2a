"""How often each token id occurs."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quadroute.runtime.errors import InputError, check_range

MAX_VOCABULARY = 2**24


def count_tokens(batches: Iterable[Any], vocab_size: int | None = None) -> Tensor:
    """Count ids over batches: tensors, arrays, lists, or mappings with `input_ids` and `attention_mask`.

    Negative ids, such as the label -100, are skipped. The result is int64, and on the CPU.
    """
    check_range("vocab_size", vocab_size or 0, 0, MAX_VOCABULARY)
    counts = torch.zeros(vocab_size or 0, dtype=torch.int64, device="cpu")
    for batch in [batches] if isinstance(batches, Tensor | np.ndarray | Mapping) else batches:
        ids = _ids(batch)
        if len(ids):
            check_range("a token id", int(ids.max()), 0, (vocab_size or MAX_VOCABULARY) - 1)
            seen = ids.bincount(minlength=len(counts))
            seen[: len(counts)] += counts
            counts = seen
    return counts


def _ids(batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        ids = torch.as_tensor(batch["input_ids"])
        return _ids(
            ids[torch.as_tensor(batch["attention_mask"]).bool()] if "attention_mask" in batch else ids
        )
    ids = batch.cpu() if isinstance(batch, Tensor) else torch.tensor(np.asarray(batch), device="cpu")
    if ids.numel() and ids.is_floating_point():
        raise InputError(f"token ids must be integers, got {ids.dtype}")
    ids = ids.flatten().long()
    return ids[ids >= 0]


def token_shares(counts: Any) -> np.ndarray:
    """Counts as shares of the text. An id that was never seen gets a small share, so that these spread too."""
    values = torch.as_tensor(counts, device="cpu").double().numpy()
    if values.ndim != 1 or not np.isfinite(values).all() or (values < 0).any() or not values.any():
        raise InputError("token_counts must be one nonnegative count for each token id, and not all zero")
    check_range("the length of token_counts", len(values), 1, MAX_VOCABULARY)
    values = np.maximum(values, values[values > 0].min() / 16)
    return values / values.sum()  # type: ignore[no-any-return]
