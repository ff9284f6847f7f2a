"""Objective against matvecs, for the solver and its rivals, all from the centre of the simplex."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from benchmarks.solver_experiment.rivals import RIVALS, Problems, Rival
from quadroute.qp import solve

SOLVER = "active-set CG"
FLOOR = 1e-13

_TOLERANCES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-10)


@dataclass(frozen=True)
class Trace:
    """Mean matvecs a problem, and the share of the starting point's excess objective that is left."""

    matvecs: list[float]
    gaps: list[float]


class Race:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self._best = problems.objective(solve(problems.A, problems.b, simplex=True, method="direct").x)
        self._excess = (problems.objective(problems.centre()) - self._best).sum().clamp_min(1e-300)

    def gap(self, x: Tensor) -> Tensor:
        return ((self.problems.objective(x) - self._best).sum(-1) / self._excess).clamp_min(FLOOR)

    def traces(self, budget: int) -> dict[str, Trace]:
        """The solver at tighter and tighter tolerances, and each rival for `budget` matvecs."""
        rivals = {name: self.run(rival, budget)[0] for name, rival in RIVALS.items()}
        return {SOLVER: self._solver_trace(), **rivals}

    def run(self, rival: Rival, budget: int) -> tuple[Trace, Tensor]:
        """The trace and last iterate of `rival`, at the rate that does best in hindsight."""
        rates = torch.tensor(rival.rates).to(self.problems.b)[:, None, None]
        gaps = []
        for x in islice(rival.iterates(self.problems, rates), budget):
            gaps.append(self.gap(x))
        lowest = torch.stack(gaps).nan_to_num(torch.inf).cummin(0).values
        # The lowest final gap wins; between rates that reach the floor, the one that falls sooner.
        best = min(range(len(rates)), key=lambda rate: (lowest[-1, rate], lowest[:, rate].log().sum()))
        return Trace(list(map(float, range(1, budget + 1))), lowest[:, best].tolist()), x[best]

    def _solver_trace(self) -> Trace:
        A, b, start = self.problems.A, self.problems.b, self.problems.centre()
        solutions = [solve(A, b, simplex=True, method="cg", start=start, tol=tol) for tol in _TOLERANCES]
        return Trace(
            [solution.matvecs.double().mean().item() for solution in solutions],
            [self.gap(solution.x).item() for solution in solutions],
        )
