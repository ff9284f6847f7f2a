"""Search in rounds. Each tries other copy counts, lays them out and anneals; the best layout is kept."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quadroute.placement.search.layouts import chain, count_copies, pack
from quadroute.placement.search.replanning import MoveLimit, moved_slots, recount, without_repeats
from quadroute.placement.search.swaps import Swaps, tries_for
from quadroute.placement.search.traffic import Traffic
from quadroute.placement.splitting import mean_excess


@dataclass(frozen=True, kw_only=True)
class _Tuning:
    drift: float  # This and its power are as in `Traffic.fit`.
    drift_power: float
    deviations: float  # Copies go by a weight: an expert's mean plus this many deviations.
    jitter: float  # Later rounds scale the weights at random, by about this much.
    tries: int  # For a layer, over all its rounds.
    most_rounds: int
    seen_steps: int  # The rounds are judged on this many seen steps, and this many rougher ones.
    rough_steps: int


_EVEN = _Tuning(
    drift=0.08,
    drift_power=0.75,
    deviations=2,
    jitter=0.15,
    tries=1_200_000,
    most_rounds=32,
    seen_steps=256,
    rough_steps=0,
)
# The exact split mends the seen changes by itself, so its layouts are planned and judged on larger ones.
_EXACT = _Tuning(
    drift=0.2,
    drift_power=0.5,
    deviations=1,
    jitter=0.05,
    tries=600_000,
    most_rounds=16,
    seen_steps=32,
    rough_steps=32,
)

Start = Callable[[np.ndarray, np.ndarray, int], np.ndarray | None]


@dataclass(frozen=True)
class Search:
    """A search for the layout of one node's experts, whose seen loads are `steps` of (steps, experts)."""

    steps: np.ndarray
    ranks: int
    exact: bool
    nodes: int = 1  # They share the layer's tries.
    doubt: float = 1.0  # This scales the drift,
    daring: float = 1.0  # and this the jitter.

    @property
    def _tuning(self) -> _Tuning:
        return _EXACT if self.exact else _EVEN

    @cached_property
    def traffic(self) -> Traffic:
        drift = self.doubt * self._tuning.drift
        return Traffic.fit(self.steps, ranks=self.ranks, drift=drift, drift_power=self._tuning.drift_power)

    @property
    def weight(self) -> np.ndarray:
        return self.traffic.mean + self._tuning.deviations * self.traffic.deviation

    def afresh(self, redundant: int, *, start: Start = chain) -> np.ndarray:
        """For the exact split, `start(mean, copies, ranks)` joins the ranks."""

        def attempt(number: int, weight: np.ndarray) -> np.ndarray:
            swaps, copies = Swaps(self.traffic, seed=number), count_copies(weight, redundant, self.ranks)
            # With too few copies to join all ranks, a layout for the even split may be the better start.
            joins = self.exact and (number % 2 == 0 or redundant >= self.ranks - 1)
            layout = start(self.traffic.mean, copies, self.ranks) if joins else None
            if layout is None:
                layout = swaps.for_even_split(pack(self.traffic.mean, copies, self.ranks, apart=True))
            return swaps.for_exact_split(layout) if self.exact else layout

        return self._best(attempt, slots=self.steps.shape[1] + redundant)

    def within(self, limit: MoveLimit) -> np.ndarray:
        """The limit must leave room to replace the previous layout's repeats."""
        kept = without_repeats(limit.previous, self.weight)
        spare = limit.most - moved_slots(kept, limit.previous)

        def attempt(number: int, weight: np.ndarray) -> np.ndarray:
            # Rounds differ in the share of the limit that goes on copy counts.
            swaps = Swaps(self.traffic, limit, seed=number)
            layout = recount(kept, weight, most=spare * (number % 4) // 6)
            if not self.exact or number % 3 == 1:
                layout = swaps.for_even_split(layout)
            return swaps.for_exact_split(layout) if self.exact else layout

        return self._best(attempt, slots=kept.size, rival=kept)

    def improve(self, layout: np.ndarray) -> np.ndarray:
        swaps = Swaps(self.traffic)
        return swaps.for_exact_split(layout) if self.exact else swaps.for_even_split(layout)

    def _best(
        self, attempt: Callable[[int, np.ndarray], np.ndarray], *, slots: int, rival: np.ndarray | None = None
    ) -> np.ndarray:
        tuning, rng = self._tuning, np.random.default_rng(0)
        seen = rng.permutation(self.steps)[: tuning.seen_steps]
        judged = np.concatenate([seen, self.traffic.sample(tuning.rough_steps, rng, spread=2.0)])
        rounds = np.clip(tuning.tries // (tries_for(slots) * self.nodes), 2, tuning.most_rounds)

        best, least = rival, np.inf if rival is None else mean_excess(rival, judged, exact=self.exact)
        weight = tried = self.weight
        for number in range(rounds):
            layout = attempt(number, tried)
            excess = mean_excess(layout, judged, exact=self.exact)
            if excess < least:
                best, least, weight = layout, excess, tried
            tried = weight * np.exp(self.daring * tuning.jitter * rng.standard_normal(len(weight)))
        assert best is not None
        return best
