"""Rows of B that only rounding to float32 keeps from being redundant.

Taken at its word, such a row is one more constraint, made of noise, and it can move x anywhere.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.matrices import CPU, as_tensor
from quadroute.qp.records import Batch, Settings

_ROUNDING, _BALANCING_ROUNDS = 1e-6, 3


def without_redundant_rows(batch: Batch, settings: Settings) -> Batch:
    """The batch with such rows set to zero, or `batch` itself if it has none."""
    if not settings.single or batch.B is None or batch.B.shape[1] < 2:
        return batch
    kept = _independent_rows(as_tensor(batch.B, CPU).numpy())
    if kept.all():
        return batch
    masks: list[Any] = [kept[:, :, None], kept.repeat(len(batch.c) // len(kept), 0)]
    if isinstance(batch.B, Tensor):
        masks = [torch.as_tensor(mask, device=batch.B.device) for mask in masks]
    return batch._replace(B=batch.B * masks[0], c=batch.c * masks[1])


def _independent_rows(B: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on a stack, once the units of its rows and columns are taken out."""
    B = np.nan_to_num(B, posinf=0.0, neginf=0.0)
    for axis in (1, 2) * _BALANCING_ROUNDS:
        B /= np.linalg.norm(B, axis=axis, keepdims=True).clip(min=1e-300)
    kept = np.empty(B.shape[:2], bool)
    for k in range(B.shape[1]):
        row, earlier = B[:, k : k + 1], B[:, :k]
        for _ in range(2):
            row -= row @ earlier.mT @ earlier
        length = np.linalg.norm(row, axis=2, keepdims=True)
        row *= (length > _ROUNDING) / length.clip(min=_ROUNDING)
        kept[:, k] = length[:, 0, 0] > _ROUNDING
    return kept
