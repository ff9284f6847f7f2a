"""The operators on expert rows: number them, fill them, activate them, and sum them back into tokens.

Slot `t * top_k + j` is token t's j-th pick. Each slot that has an expert gets one row, and an expert's rows
are adjacent and in token order. `slots` gives each row's slot and `places` each slot's row; -1 is none.
"""

import torch
from torch import Tensor

from quadroute.runtime.operators import operator


@operator(__name__)
def number_rows(experts: Tensor, num_experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """`slots`, `places`, and where each expert's rows end. A `capacity` of 0 packs them."""
    rows = num_experts * capacity if capacity else experts.numel()
    slots, places, ends = (
        experts.new_empty(n, dtype=torch.int32) for n in (rows, experts.shape, num_experts)
    )
    return slots, places, ends


@operator(__name__)
def gather_rows(x: Tensor, slots: Tensor, places: Tensor) -> Tensor:
    """Each row's token, or zeros."""
    return x.new_empty(len(slots), x.shape[1])


@operator(__name__)
def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    """The sum of each token's rows."""
    return rows.new_empty(len(places), rows.shape[1])


@operator(__name__)
def activate(hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool) -> Tensor:
    """SwiGLU of a row's two halves, or GELU of the row, times its slot's weight.

    Weighting here, and not after the second product, means that the experts' outputs need not be kept.
    """
    return hidden.new_empty(len(hidden), hidden.shape[1] // (1 + gated))


@operator(__name__)
def activate_backward(
    gradient: Tensor, hidden: Tensor, weights: Tensor, slots: Tensor, gated: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `hidden` and `weights`."""
    return hidden.new_empty(hidden.shape), weights.new_empty(weights.shape)
