"""CPU kernels for the operators in `rows`. Each makes one pass where its definition makes several."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from quadroute.runtime.floats import array, exp, load, store
from quadroute.runtime.kernels import FAST_MATH, kernel, step
from quadroute.runtime.threads import parallel_for

UNKNOWN_EXPERT = "a routing names an expert that this layer does not have"

# Waking a thread costs about as much as this many elements.
_GRAIN = 2**17
_ONE = np.float32(1)
_CUBIC = 0.044715
_GELU = 2 * math.sqrt(2 / math.pi)


def sum_rows(rows: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    counts = (places >= 0).sum(1, dtype=torch.int32)
    starts = counts.cumsum(0, dtype=torch.int32) - counts
    return embedding_bag(places.masked_select(places >= 0), rows.detach(), starts, mode="sum")


def activate(hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool) -> Tensor:
    active = _writable(hidden, hidden.shape[1] // (1 + gated))
    inputs = array(hidden), array(weights).ravel(), array(slots), gated
    parallel_for(_activate, len(hidden), *inputs, array(active), grain=_GRAIN // hidden.shape[1] + 1)
    return active.to(hidden.dtype)


def activate_backward(
    gradient: Tensor, hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    by_hidden, by_weights = _writable(hidden, hidden.shape[1]), weights.new_zeros(weights.shape)
    inputs = array(gradient), array(hidden), array(weights).ravel(), array(slots), gated
    outputs = array(by_hidden), array(by_weights).ravel()
    parallel_for(_activate_backward, len(hidden), *inputs, *outputs, grain=_GRAIN // hidden.shape[1] + 1)
    return by_hidden.to(hidden.dtype), by_weights


def _writable(like: Tensor, width: int) -> Tensor:
    """Empty rows that a kernel can fill. It cannot write float16."""
    return like.new_empty(len(like), width, dtype=torch.float32 if like.dtype == torch.float16 else None)


@kernel(fastmath=FAST_MATH)
def _activate(
    start: int,
    stop: int,
    hidden: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    gated: bool,
    active: np.ndarray,
) -> None:
    width = active.shape[1]
    for index in range(start, stop):
        gate, up, out = hidden[index], hidden[index, width:], active[index]
        if slots[index] < 0:
            out[:] = 0
            continue
        weight = weights[slots[index]]
        if gated:
            for column in range(width):
                store(out, column, silu(load(gate, column))[0] * load(up, column) * weight)
        else:
            for column in range(width):
                store(out, column, gelu(load(gate, column))[0] * weight)


@kernel(fastmath=FAST_MATH)
def _activate_backward(
    start: int,
    stop: int,
    gradient: np.ndarray,
    hidden: np.ndarray,
    weights: np.ndarray,
    slots: np.ndarray,
    gated: bool,
    by_hidden: np.ndarray,
    by_weights: np.ndarray,
) -> None:
    width = gradient.shape[1]
    for index in range(start, stop):
        incoming, gate, up = gradient[index], hidden[index], hidden[index, width:]
        by_gate, by_up = by_hidden[index], by_hidden[index, width:]
        if slots[index] < 0:
            by_gate[:] = 0
            continue
        weight, total = weights[slots[index]], by_weights[slots[index]]
        if gated:
            for column in range(width):
                value, slope = silu(load(gate, column))
                flow, other = load(incoming, column), load(up, column)
                total += flow * value * other
                store(by_gate, column, flow * weight * other * slope)
                store(by_up, column, flow * weight * value)
        else:
            for column in range(width):
                value, slope = gelu(load(gate, column))
                total += load(incoming, column) * value
                store(by_gate, column, load(incoming, column) * weight * slope)
        by_weights[slots[index]] = total


@step(inline="always")
def silu(x: Any) -> tuple[Any, Any]:
    """The value and the slope."""
    sigmoid = _ONE / (_ONE + exp(-x))
    return x * sigmoid, sigmoid * (_ONE + x * (_ONE - sigmoid))


@step(inline="always")
def gelu(x: Any) -> tuple[Any, Any]:
    """The value and the slope of the tanh form."""
    real = type(x)
    sigmoid = _ONE / (_ONE + exp(-real(_GELU) * x * (_ONE + real(_CUBIC) * x * x)))
    return x * sigmoid, sigmoid * (
        _ONE + x * (_ONE - sigmoid) * real(_GELU) * (_ONE + real(3 * _CUBIC) * x * x)
    )
