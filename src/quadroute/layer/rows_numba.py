"""The row operators on the CPU."""

import math
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from quadroute.runtime.floats import KERNEL, array, exp, load, store, writable
from quadroute.runtime.threads import parallel_for

# Waking a thread costs about as much as this many elements.
_GRAIN = 2**16
_ONE = np.float32(1)
_CUBIC = 0.044715
_GELU = 2 * math.sqrt(2 / math.pi)


def number_rows(experts: Tensor, num_experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = np.full(num_experts * capacity or experts.numel(), -1, np.int32)
    places, ends = np.empty(experts.shape, np.int32), np.zeros(num_experts, np.int32)
    _number_rows(experts.contiguous().numpy().ravel(), capacity, slots, places.ravel(), ends)
    return torch.from_numpy(slots), torch.from_numpy(places), torch.from_numpy(ends)


def gather_rows(x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    rows = writable(x, len(slots), x.shape[1])
    _over_rows(_gather_rows, rows, array(x), slots.numpy(), places.shape[1], array(rows))
    return rows.to(x.dtype)


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    sums = writable(rows, len(places), rows.shape[1])
    _over_rows(_sum_rows, sums, array(rows), places.numpy(), array(sums))
    return sums.to(rows.dtype)


def activate(hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool) -> Tensor:
    active = writable(hidden, len(hidden), hidden.shape[1] // (1 + gated))
    _over_rows(_activate, hidden, array(hidden), array(weights).ravel(), slots.numpy(), gated, array(active))
    return active.to(hidden.dtype)


def activate_backward(
    gradient: Tensor, hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    by_hidden, by_weights = writable(hidden, *hidden.shape), weights.new_zeros(weights.shape)
    inputs = array(gradient), array(hidden), array(weights).ravel(), slots.numpy(), gated
    _over_rows(_activate_backward, hidden, *inputs, array(by_hidden), by_weights.numpy().ravel())
    return by_hidden.to(hidden.dtype), by_weights


def _over_rows(kernel: Any, rows: Tensor, *args: Any) -> None:
    parallel_for(kernel, len(rows), *args, grain=_GRAIN // rows.shape[1] + 1)


@njit(cache=True, nogil=True)
def _number_rows(
    experts: np.ndarray, capacity: int, slots: np.ndarray, places: np.ndarray, ends: np.ndarray
) -> None:
    for expert in experts:
        if expert < -1 or expert >= len(ends):
            raise ValueError("a routing names an expert that this layer does not have")
        if expert >= 0:
            ends[expert] += 1
    start = 0
    for expert in range(len(ends)):
        if capacity and ends[expert] > capacity:
            raise ValueError("a routing gives an expert more tokens than its stated capacity")
        ends[expert], start = start, start + (capacity if capacity else ends[expert])
    for slot, expert in enumerate(experts):
        places[slot] = -1
        if expert >= 0:
            places[slot], slots[ends[expert]] = ends[expert], slot
            ends[expert] += 1


@njit(**KERNEL)
def _gather_rows(
    start: int, stop: int, x: np.ndarray, slots: np.ndarray, top_k: int, rows: np.ndarray
) -> None:
    for index in range(start, stop):
        row = rows[index]
        if slots[index] < 0:
            row[:] = 0
            continue
        token = x[slots[index] // top_k]
        for column in range(len(row)):
            row[column] = token[column]


@njit(**KERNEL)
def _sum_rows(start: int, stop: int, rows: np.ndarray, places: np.ndarray, sums: np.ndarray) -> None:
    total = np.full(sums.shape[1], load(np.zeros(1, sums.dtype), 0))
    for token in range(start, stop):
        for place in places[token]:
            if place >= 0:
                row = rows[place]
                for column in range(len(total)):
                    total[column] += load(row, column)
        out = sums[token]
        for column in range(len(total)):
            store(out, column, total[column])
            total[column] = 0


@njit(**KERNEL)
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


@njit(**KERNEL)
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


@njit(inline="always")
def silu(x: Any) -> tuple[Any, Any]:
    """The value and the slope."""
    sigmoid = _ONE / (_ONE + exp(-x))
    return x * sigmoid, sigmoid * (_ONE + x * (_ONE - sigmoid))


@njit(inline="always")
def gelu(x: Any) -> tuple[Any, Any]:
    """The value and the slope of the tanh form."""
    real = type(x)
    sigmoid = _ONE / (_ONE + exp(-real(_GELU) * x * (_ONE + real(_CUBIC) * x * x)))
    return x * sigmoid, sigmoid * (
        _ONE + x * (_ONE - sigmoid) * real(_GELU) * (_ONE + real(3 * _CUBIC) * x * x)
    )
