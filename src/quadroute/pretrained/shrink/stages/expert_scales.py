"""Fit a nonnegative scale to each expert's output."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from quadroute.pretrained.measure.overlap import sum_by_expert, sum_by_pair
from quadroute.pretrained.model.mixture import Mixture
from quadroute.pretrained.shrink.stages.base import Routes, RoutingStage
from quadroute.qp import solve

RIDGE = 1e-2


@dataclass(frozen=True)
class ExpertWeights(RoutingStage):
    name = "weights"
    title = "fit expert weights"
    scales: Tensor

    @classmethod
    def fit(cls, routes: Routes) -> tuple[Self, Routes]:
        routes = fit_scales(routes)
        return cls(routes.scales), routes

    def apply(self, mixture: Mixture) -> Mixture:
        return mixture.scaled(self.scales)


def fit_scales(routes: Routes) -> Routes:
    """The best nonnegative scale on each expert's output. One that no token reaches keeps its own."""
    experts, weights = routes.gate.route(routes.logits)
    gram, toward = routes.overlap.restrict(routes.kept[experts])
    A = sum_by_pair(gram * weights[:, :, None] * weights[:, None], experts, len(routes.kept))
    b = sum_by_expert(toward * weights, experts, len(routes.kept))
    return replace(routes, scales=solve_near(A, b, routes.scales, simplex=False))


def solve_near(A: Tensor, b: Tensor, prior: Tensor, *, simplex: bool) -> Tensor:
    """Minimise 1/2 x'Ax - b'x with a ridge toward `prior`, which also covers the rounding in A."""
    diagonal = A.diagonal(dim1=-2, dim2=-1)
    ridge = RIDGE * (diagonal + (float(diagonal.mean()) or 1.0))
    A, b = (A + A.mT) / 2 + torch.diag_embed(ridge), b + ridge * prior
    # So few and such small problems would not repay compiling a GPU kernel.
    return torch.from_numpy(solve(A.cpu().numpy(), b.cpu().numpy(), simplex=simplex).x).to(prior)
