"""Fit by groups: tokens with the same first two experts share one sparse mixture of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.fitting.probe import Scores
from quadroute.fitting.routers import group_keys, shares
from quadroute.qp import Solution, solve

_LEAST_TOKENS = 4
# A token's slopes include what it does to later tokens, so a loss near zero must not divide them.
_LOSS_FLOOR = 0.1
_TINY = 1e-30
_MAX_ENTRIES = 1 << 24


@dataclass(frozen=True)
class GroupProblem:
    """For G groups: their keys, A of (G, E, E), b of (G, E), and each one's mean weights as routed now."""

    keys: Tensor
    A: Tensor
    b: Tensor
    present: Tensor
    offset: Tensor

    def change(self, x: Tensor) -> Tensor:
        """The modelled change in each group's mean loss under mixtures `x`."""
        return (x * (0.5 * (self.A @ x[..., None])[..., 0] - self.b)).sum(1) + self.offset


def group_problem(scores: Scores, *, curvature: float, ridge: float) -> GroupProblem:
    """A Gauss-Newton model: a token whose loss moves by d to first order moves by d + c d^2 / 2.

    c is `curvature` over the token's loss, so the model has no units; 1/2 is exact for a squared residual.
    The ridge pulls toward the group's present weights, as hard as `ridge` more tokens would.
    """
    slopes, experts = scores.by_expert, scores.by_expert.shape[1]
    dense = torch.zeros_like(slopes).scatter_add_(
        1, scores.experts.clamp_min(0), shares(scores.weights.to(slopes))
    )
    token_keys = group_keys(scores.experts, scores.weights, experts)
    keys, counts = token_keys.unique(return_counts=True)
    largest = counts.argsort(descending=True, stable=True)[: max(1, _MAX_ENTRIES // experts**2)]
    largest = largest[: max(1, int((counts >= _LEAST_TOKENS).sum()))]
    members = [torch.where(token_keys == key)[0] for key in keys[largest]]

    sizes = scores.losses.abs()
    scaled = slopes * (curvature / (sizes + _LOSS_FLOOR * sizes.mean() + _TINY)).sqrt()[:, None]
    damping = (ridge * scaled.square().mean() + _TINY) / counts[largest, None]
    present = torch.stack([dense[rows].mean(0) for rows in members])
    gram = torch.stack([scaled[rows].T @ scaled[rows] / len(rows) for rows in members])
    gradient = torch.stack([slopes[rows].mean(0) for rows in members])
    return GroupProblem(
        keys=keys[largest],
        A=gram + torch.diag_embed(damping.expand_as(present)),
        b=damping * present - gradient,
        present=present,
        offset=0.5 * (damping * present.square()).sum(1),
    )


def sparse_mixtures(problem: GroupProblem, max_active: int) -> list[Solution]:
    """Solve, bar the lightest experts of any mixture that has too many, and solve again until none has.

    Returns every solution on the way; the last has at most `max_active` experts in each group.
    """
    solutions = [solve(problem.A, problem.b, simplex=True, method="cg", start=problem.present)]
    while (most := int((solutions[-1].x > 0).sum(1).max())) > max_active:
        heaviest = solutions[-1].x.topk(max(max_active, most * 3 // 4), dim=1)
        start = torch.zeros_like(problem.b).scatter(1, heaviest.indices, heaviest.values)
        b = problem.b.masked_fill(start == 0, -torch.inf)
        solutions.append(
            solve(problem.A, b, simplex=True, method="cg", start=start / start.sum(1, keepdim=True))
        )
    return solutions
