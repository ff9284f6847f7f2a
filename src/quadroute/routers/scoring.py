"""The operators of Latin routing: score a token's candidates, then weigh the experts that it was given."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from quadroute.runtime.operators import operator

# Logits are this times x @ weight.T. A router that learns more slowly than its experts trains a better model.
LOGIT_SCALE = 0.25


@operator(__name__)
def look_up(starts: Tensor, cells: Tensor, ids: Tensor, positions: Tensor | None) -> Tensor:
    """Each id's row of `cells`, as `CellTable` lays them out. Missing `positions` are zero."""
    return cells.new_empty(len(ids), cells.shape[1])


@operator(__name__)
def score_candidates(
    x: Tensor,
    weight: Tensor,
    correction: Tensor,
    starts: Tensor,
    cells: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    mask: Tensor | None,
    length: int,
    top_k: int,
    prior: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Each token's candidates, their logits, their scores, its best `top_k`, and the load of those.

    Candidates are as `look_up` gives them; with no `ids`, the position is the row. With no `positions`,
    the tokens are rows of `length`. A score is the logit plus the expert's `correction`, plus `prior` on
    the first `top_k` candidates.
    """
    shape = len(x), cells.shape[1]
    logits, scores = (x.new_empty(shape, dtype=torch.float32) for _ in range(2))
    best, load = (x.new_empty(size, dtype=torch.int64) for size in ((len(x), top_k), len(weight)))
    return cells.new_empty(shape), logits, scores, best, load


@operator(__name__)
def weigh(
    x: Tensor, weight: Tensor, candidates: Tensor, logits: Tensor, experts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights of `experts`, the softmax of the candidates, and the number of tokens that were forced.

    One expert has its probability among the candidates and itself; several have their own softmax.
    """
    return logits.new_empty(experts.shape), logits.new_empty(logits.shape), logits.new_empty(())


@operator(__name__)
def weigh_backward(
    by_weights: Tensor,
    by_probabilities: Tensor | None,
    x: Tensor,
    weight: Tensor,
    candidates: Tensor,
    experts: Tensor,
    weights: Tensor,
    probabilities: Tensor,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `weight`."""
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


class Weigh(torch.autograd.Function):
    """`weigh`, with the logits taken as the function of `x` and `weight` that they are."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, candidates: Tensor, logits: Tensor, experts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        weights, probabilities, forced = weigh(x, weight, candidates, logits, experts)
        ctx.save_for_backward(x, weight, candidates, experts, weights, probabilities)
        ctx.mark_non_differentiable(forced)
        ctx.set_materialize_grads(False)
        return weights, probabilities, forced

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, by_weights: Tensor | None, by_probabilities: Tensor | None, _: Any
    ) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        by_weights = torch.zeros_like(saved[4]) if by_weights is None else by_weights
        return *weigh_backward(by_weights, by_probabilities, *saved), None, None, None
