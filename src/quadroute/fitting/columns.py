"""Fit by columns: each column of a mixing matrix W is a simplex least-squares problem, and ZW routes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.fitting.method import Candidate
from quadroute.fitting.probe import Probe, Scores
from quadroute.fitting.routers import ColumnRouter, base_router
from quadroute.qp import solve
from quadroute.routers.base import Router

TEMPERATURE = 0.25
RIDGES = (30.0, 1.0, 0.03)


@dataclass(frozen=True)
class Columns:
    """A damping is a ridge."""

    temperature: float = TEMPERATURE
    dampings: tuple[float, ...] = RIDGES
    scales_gates = False

    def score(self, probe: Probe) -> Scores:
        return probe.losses()

    def fit(self, scores: Scores, present: Router, damping: float) -> Candidate:
        A, b = column_problem(scores, temperature=self.temperature, ridge=damping)
        start = present.mixing.T if isinstance(present, ColumnRouter) else torch.eye(len(A))
        solution = solve(A, b, simplex=True, method="cg", start=start.to(A))
        return Candidate(ColumnRouter(base_router(present), solution.x.T), A, b, [solution])

    def unchanged(self, base: Router) -> ColumnRouter:
        return ColumnRouter(base, torch.eye(base.num_experts))


def column_problem(scores: Scores, *, temperature: float, ridge: float) -> tuple[Tensor, Tensor]:
    """A, (E, E), and one row of b for each expert e, for the mean of (Zw - Y[:, e])^2 and a ridge.

    Z holds the router's probabilities and Y is softmax(-loss / temperature). The ridge pulls W toward the
    identity, which is the router as it was, and is relative to the mean diagonal of Z'Z.
    """
    Z, Y = scores.preferences, torch.softmax(-scores.by_expert / temperature, dim=1)
    gram = Z.T @ Z / len(Z)
    damping = ridge * gram.diagonal().mean() * torch.eye(len(gram)).to(gram)
    return gram + damping, Y.T @ Z / len(Z) + damping
