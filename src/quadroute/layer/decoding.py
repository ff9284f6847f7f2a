"""Run the experts on a few tokens in one CPU kernel, with no gradient.

A decoded token reads each of its experts once and does little arithmetic, so sorting rows by expert and
calling a matrix product for each would take longer than the work.
"""

import numpy as np
import torch
from torch import Tensor

from quadroute._compat import NO_REFERENCE_COUNTS
from quadroute.layer.rows import nonlinearity, number_rows
from quadroute.layer.rows_cpu import UNKNOWN_EXPERT, gelu, silu
from quadroute.runtime.floats import array, load
from quadroute.runtime.kernels import FAST_MATH, kernel, step
from quadroute.runtime.operators import define_operator
from quadroute.runtime.threads import parallel_for, thread_count

# Waking a thread costs about as much as reading this many weights.
_GRAIN = 2**18
# A task's share of a row is long enough for the processor to fetch ahead.
_LEAST_UNITS = 128


def _on_cpu(x: Tensor, experts: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Threads take a pick each, or part of its hidden units."""
    picks, (_, units, dim) = experts.numel(), down.shape
    parts = max(1, min(-(-thread_count() // picks), units // _LEAST_UNITS))
    sums = x.new_zeros(len(x), experts.shape[1] * parts, dim, dtype=torch.float32)
    arrays = map(array, (x, experts, weights, up, down, sums))
    parallel_for(_decode, picks * parts, *arrays, grain=_GRAIN * parts // (units * dim) + 1)
    return sums.sum(1)


@define_operator(cpu=_on_cpu)
def decode(x: Tensor, experts: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """What `Experts.forward` gives, in float32."""
    _, places, _ = number_rows(experts, up.shape[0], None)
    hidden = torch.einsum("td,tkdh->tkh", x.float(), up[experts].float())
    active = nonlinearity(hidden, gated=up.shape[2] > down.shape[1]) * weights[..., None]
    outputs = torch.einsum("tkh,tkhd->tkd", active, down[experts].float())
    return outputs.where(places[..., None] >= 0, 0).sum(1)


@kernel(fastmath=FAST_MATH)
def _decode(
    start: int,
    stop: int,
    x: np.ndarray,
    experts: np.ndarray,
    weights: np.ndarray,
    up: np.ndarray,
    down: np.ndarray,
    sums: np.ndarray,
) -> None:
    units, tasks = down.shape[1], sums.shape[1]
    parts, gated = tasks // experts.shape[1], up.shape[2] > units
    features = np.empty(x.shape[1], np.float32)
    for task in range(start, stop):
        token, pick, part = task // tasks, task % tasks // parts, task % parts
        expert, first, last = experts[token, pick], part * units // parts, (part + 1) * units // parts
        if expert < -1 or expert >= len(up):
            raise ValueError(UNKNOWN_EXPERT)
        if expert < 0:
            continue
        for column in range(len(features)):
            features[column] = load(x[token], column)
        hidden = np.zeros(up.shape[2], np.float32)
        if parts == 1:
            _add_rows(features, up[expert], 0, hidden)
        else:
            for offset in range(first, up.shape[2], units):
                _add_rows(features, up[expert], offset, hidden[offset : offset + last - first])
        for unit in range(first, last):
            active = silu(hidden[unit])[0] * hidden[units + unit] if gated else gelu(hidden[unit])[0]
            hidden[unit] = active * load(weights[token], pick)
        _add_rows(hidden[first:last], down[expert, first:last], 0, sums[token, task % tasks])


@step(forceinline=True, fastmath=FAST_MATH, **NO_REFERENCE_COUNTS)
def _add_rows(factors: np.ndarray, matrix: np.ndarray, offset: int, total: np.ndarray) -> None:
    """`total += factors @ matrix[:, offset:]`, four rows at a time so that `total` is written less often."""
    whole = len(factors) // 4 * 4
    for row in range(0, whole, 4):
        a, b, c, d = factors[row], factors[row + 1], factors[row + 2], factors[row + 3]
        first, second = matrix[row, offset:], matrix[row + 1, offset:]
        third, fourth = matrix[row + 2, offset:], matrix[row + 3, offset:]
        for column in range(len(total)):
            total[column] += (
                a * load(first, column)
                + b * load(second, column)
                + c * load(third, column)
                + d * load(fourth, column)
            )
    for row in range(whole, len(factors)):
        for column in range(len(total)):
            total[column] += factors[row] * load(matrix[row], offset + column)
