"""What every method hands back for a flat batch."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

METHODS = ("active_set", "groups", "block_pivots", "wide", "cg", "descent", "refinement", "qr", "triton")

Array = TypeVar("Array", np.ndarray, Tensor)


class Outcome(NamedTuple, Generic[Array]):
    """One row for each problem. It holds NumPy arrays until it goes back to a caller who passed tensors."""

    x: Array
    multipliers: Array
    objective: Array
    residual: Array
    misfit: Array  # NaN where the method could not tell it to ten digits; in the end zero if there is no Z
    pivots: Array
    matvecs: Array
    status: Array
    method: Array  # an index into METHODS


def empty_outcome(count: int, size: int, rows: int) -> Outcome[np.ndarray]:
    """For a kernel to fill."""
    reals = (np.empty((count, size)), np.zeros((count, rows)), *(np.empty(count) for _ in range(3)))
    return Outcome._make([*reals, *(np.zeros(count, np.int32) for _ in range(4))])


def empty_tensors(like: Tensor, size: int, rows: int) -> Outcome[Tensor]:
    """With the count, dtype and device of `like`."""
    count = like.shape[0]
    reals = [like.new_empty(count, *shape) for shape in ((size,), (rows,), (), (), ())]
    return Outcome._make([*reals, *(like.new_empty(count, dtype=torch.int32) for _ in range(4))])


def record(outcome: Outcome[Array], problems: np.ndarray | Tensor, attempt: Outcome[Array]) -> None:
    """Write a later attempt at some of the problems into `outcome`. The work of both adds up."""
    attempt.pivots[:] += outcome.pivots[problems]
    attempt.matvecs[:] += outcome.matvecs[problems]
    for whole, part in zip(outcome, attempt, strict=True):
        whole[problems] = part


def to_tensors(outcome: Outcome[np.ndarray], like: Tensor) -> Outcome[Tensor]:
    """The dtype changes before the device, since Apple's GPUs have no float64."""
    parts = (torch.from_numpy(part) for part in outcome)
    return Outcome._make(
        (part.to(like.dtype) if part.is_floating_point() else part).to(like.device) for part in parts
    )
