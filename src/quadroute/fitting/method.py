"""What the two ways of fitting have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from quadroute.fitting.probe import Probe, Scores
from quadroute.fitting.routers import FittedRouter
from quadroute.qp import Solution
from quadroute.routers.base import Router


@dataclass(frozen=True)
class Candidate:
    """A fitted router, the simplex problems behind it, and every solve that it took."""

    router: FittedRouter
    A: Tensor
    b: Tensor
    solutions: list[Solution]


class Method(Protocol):
    @property
    def dampings(self) -> Sequence[float]:
        """How hard a fit may be held to the trained routing, from the firmest down."""

    @property
    def scales_gates(self) -> bool:
        """Whether a fit can make the layer's output smaller and still use the same experts."""

    def score(self, probe: Probe) -> Scores:
        """What the method needs to know of each token."""

    def fit(self, scores: Scores, present: Router, damping: float) -> Candidate:
        """A router to replace `present`, which may be an earlier fit."""

    def unchanged(self, base: Router) -> FittedRouter:
        """The fit that routes as `base` does."""
