"""Runs gathered by router: the best learning rate of each, and means over seeds with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy.special import stdtrit

from quadroute.experiments.run import Run


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, and the half-width of its 95% Student interval; one seed gives none."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if len(values) < 2 or not all(map(math.isfinite, values)):
            return cls(fmean(values), None)
        return cls(
            fmean(values), float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / math.sqrt(len(values))
        )

    def __format__(self, style: str) -> str:
        if not math.isfinite(self.mean):
            return "-"
        return format(self.mean, style) + (
            "" if self.margin is None else f" ± {self.margin:{style.lstrip('+')}}"
        )


@dataclass(frozen=True)
class Entry:
    """One router's runs at one learning rate."""

    runs: tuple[Run, ...]

    @property
    def router(self) -> str:
        return self.runs[0].router

    @property
    def diverged(self) -> bool:
        return any(run.diverged for run in self.runs)

    def estimate(self, figure: str) -> Estimate:
        """A figure that any run lacks is NaN."""
        values = [getattr(run, figure) for run in self.runs]
        return Estimate.of([math.nan if value is None else value for value in values])

    def mean(self, figure: str) -> float:
        return self.estimate(figure).mean

    def curve(self, figure: str) -> np.ndarray:
        """A figure over training, averaged over seeds."""
        return np.array([run.curves[figure] for run in self.runs], dtype=float).mean(0)

    def rank(self, figure: str = "valid_perplexity") -> float:
        """The mean as a sort key: an entry that diverged comes last."""
        return math.inf if self.diverged or math.isnan(mean := self.mean(figure)) else mean

    def change_from(self, other: "Entry", figure: str) -> Estimate:
        """The relative difference, paired by seed: a seed fixes the data order and the shared weights."""
        theirs = {run.seed: getattr(run, figure) for run in other.runs}
        changes = [getattr(run, figure) / theirs[run.seed] - 1 for run in self.runs if run.seed in theirs]
        return Estimate.of(changes or [self.mean(figure) / other.mean(figure) - 1])


def best_entries(runs: Sequence[Run]) -> list[Entry]:
    """Each router at its rate of lowest validation perplexity, over the seeds that all its rates have."""
    by_router: dict[str, dict[float, list[Run]]] = {}
    for run in runs:
        by_router.setdefault(run.router, {}).setdefault(run.learning_rate, []).append(run)
    return [Entry(tuple(_best_rate(list(rates.values())))) for rates in by_router.values()]


def _best_rate(rates: list[list[Run]]) -> list[Run]:
    seeds = set.intersection(*({run.seed for run in runs} for runs in rates))
    return min(
        rates, key=lambda runs: Entry(tuple(run for run in runs if run.seed in seeds) or tuple(runs)).rank()
    )
