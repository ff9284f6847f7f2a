"""Fit by groups: tokens with the same first two experts share one sparse mixture of experts.

A mixture has one more entry than there are experts, for the share of the gate that goes to none. Without it,
the only way to calm an overconfident layer is to swap its experts for ones that know nothing of the token,
which lowers the loss and raises the error.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.fitting.method import Candidate
from quadroute.fitting.probe import Probe, Scores
from quadroute.fitting.routers import GroupRouter, base_router, group_keys, shares
from quadroute.qp import Solution, solve
from quadroute.routers.base import Router
from quadroute.routers.routing import spread

RIDGE = 30.0
CURVATURES = (8.0, 4.0, 2.0, 1.0, 0.5)

_LEAST_TOKENS = 4
# A token's slopes include what it does to later tokens, so a loss near zero must not divide them.
_LOSS_FLOOR = 0.1
_TINY = 1e-30
_MAX_ENTRIES = 1 << 24
# Past about a half, the loss of an overfitted classifier still falls, but its error rises again.
_MOST_IDLE = 0.5


@dataclass(frozen=True)
class Groups:
    """A damping is a curvature. `max_active` is by default the router's top-k."""

    max_active: int | None = None
    ridge: float = RIDGE
    dampings: tuple[float, ...] = CURVATURES
    scales_gates = True

    def score(self, probe: Probe) -> Scores:
        return probe.slopes()

    def fit(self, scores: Scores, present: Router, damping: float) -> Candidate:
        base = base_router(present)
        max_active = self.max_active or base.top_k
        problem = group_problem(scores, curvature=damping, ridge=self.ridge)
        mixtures, solutions = sparse_mixtures(problem, max_active)
        gains = problem.change(mixtures) < 0
        router = GroupRouter.from_mixtures(base, problem.keys[gains], mixtures[gains, :-1], max_active)
        return Candidate(router, problem.A, problem.b, solutions)

    def unchanged(self, base: Router) -> GroupRouter:
        keys, mixtures = torch.empty(0, dtype=torch.long), torch.empty(0, base.num_experts)
        return GroupRouter.from_mixtures(base, keys, mixtures, base.top_k)


@dataclass(frozen=True)
class GroupProblem:
    """For G groups: their keys, A, b of (G, E + 1), and the mixtures that the ridge pulls toward."""

    keys: Tensor
    A: Tensor
    b: Tensor
    anchor: Tensor
    offset: Tensor

    def change(self, x: Tensor) -> Tensor:
        """The modelled change in each group's mean loss under mixtures `x`."""
        return (x * (0.5 * (self.A @ x[..., None])[..., 0] - self.b)).sum(1) + self.offset


def group_problem(scores: Scores, *, curvature: float, ridge: float) -> GroupProblem:
    """A Gauss-Newton model: a token whose loss moves by d to first order moves by d + c d^2 / 2.

    c is `curvature` over the token's loss, so the model has no units; 1/2 is exact for a squared residual.
    The ridge pulls toward the group's present weights, as hard as `ridge` more tokens would, after those
    have given up the share of the gate that all tokens together are better without.
    """
    slopes, experts = scores.by_expert, scores.by_expert.shape[1] - 1
    dense = spread(shares(scores.weights.to(slopes)), scores.experts, slopes.shape[1])
    token_keys = group_keys(scores.experts, scores.weights, experts)
    keys, counts = token_keys.unique(return_counts=True)
    largest = counts.argsort(descending=True, stable=True)[: max(1, _MAX_ENTRIES // experts**2)]
    largest = largest[: max(1, int((counts >= _LEAST_TOKENS).sum()))]
    members = [torch.where(token_keys == key)[0] for key in keys[largest]]

    sizes = scores.losses.abs()
    scaled = slopes * (curvature / (sizes + _LOSS_FLOOR * sizes.mean() + _TINY)).sqrt()[:, None]
    damping = (ridge * scaled.square().mean() + _TINY) / counts[largest, None]
    idle = (-slopes[:, -1].mean() / (scaled[:, -1].square().mean() + _TINY)).clamp(0, _MOST_IDLE)
    anchor = (1 - idle) * torch.stack([dense[rows].mean(0) for rows in members])
    anchor[:, -1] = idle
    gram = torch.stack([scaled[rows].T @ scaled[rows] / len(rows) for rows in members])
    gradient = torch.stack([slopes[rows].mean(0) for rows in members])
    return GroupProblem(
        keys=keys[largest],
        A=gram + torch.diag_embed(damping.expand_as(anchor)),
        b=damping * anchor - gradient,
        anchor=anchor,
        offset=0.5 * (damping * anchor.square()).sum(1),
    )


def sparse_mixtures(problem: GroupProblem, max_active: int) -> tuple[Tensor, list[Solution]]:
    """Solve, drop the lightest experts of any mixture that has too many, and solve again until none has.

    Returns the mixtures, and every solution on the way.
    """
    A, b = problem.A, problem.b
    entries = torch.arange(b.shape[1], device=b.device).expand_as(b)
    groups = torch.arange(len(b), device=b.device)[:, None, None]
    solutions = [solve(A, b, simplex=True, method="cg", start=problem.anchor)]
    while (most := int(((x := solutions[-1].x)[:, :-1] > 0).sum(1).max())) > max_active:
        heaviest = x[:, :-1].topk(max(max_active, most * 3 // 4), dim=1).indices
        kept = torch.nn.functional.pad(heaviest, (0, 1), value=x.shape[1] - 1)
        A, b, entries = A[groups, kept[:, :, None], kept[:, None]], b.gather(1, kept), entries.gather(1, kept)
        solutions.append(solve(A, b, simplex=True, method="cg", start=x.gather(1, kept)))
    return torch.zeros_like(problem.b).scatter(1, entries, x), solutions
