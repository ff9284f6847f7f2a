"""Search in rounds. Each tries other copy counts, lays them out and anneals; the best layout is kept."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quadroute.placement.search.layouts import chain, count_copies, pack
from quadroute.placement.search.moves import MoveLimit, moved_slots, recount, without_repeats
from quadroute.placement.search.swaps import Swaps, tries_for
from quadroute.placement.search.traffic import Traffic
from quadroute.placement.splitting import mean_excess

_TRIES_PER_LAYER = 1_200_000
_MOST_ROUNDS = 32
# Copies go by an expert's mean plus this many deviations.
DEVIATIONS = 2.0
_JUDGED_STEPS = 256
_JUDGED_EXACT_STEPS = 32

Start = Callable[[np.ndarray, np.ndarray, int], np.ndarray | None]


@dataclass(frozen=True)
class Search:
    """A search for the layout of one node's experts, whose seen loads are `steps` of (steps, experts)."""

    steps: np.ndarray
    ranks: int
    exact: bool
    nodes: int = 1  # They share the layer's time.
    doubt: float = 1.0  # How much of the usual drift to allow for.
    jitter: float = 0.15  # How far later rounds scale, at random, the weights that copies go by.

    def afresh(self, redundant: int, *, start: Start = chain) -> np.ndarray:
        """For the exact split, `start(weight, copies, ranks)` joins the ranks."""

        def attempt(swaps: Swaps, weight: np.ndarray, last: bool) -> np.ndarray:
            mean, copies = swaps.traffic.mean, count_copies(weight, redundant, self.ranks)
            joins = self.exact and redundant > 0
            # With too few copies to join all ranks, a layout for the even split may be the better start.
            layout = (
                start(mean, copies, self.ranks) if joins and not (last and redundant < self.ranks) else None
            )
            if layout is None:
                layout = swaps.for_even_split(pack(mean, copies, self.ranks, apart=True))
            return swaps.for_exact_split(layout) if joins else layout

        return self._best(attempt, slots=self.steps.shape[1] + redundant)

    def within(self, limit: MoveLimit) -> np.ndarray:
        """The limit must leave room to replace the previous layout's repeats."""
        kept = without_repeats(limit.previous, self.steps.sum(0))
        spare = limit.most - moved_slots(kept, limit.previous)

        def attempt(swaps: Swaps, weight: np.ndarray, last: bool) -> np.ndarray:
            # Rounds differ in the share of the limit that goes on copy counts.
            layout = recount(kept, weight, most=spare * (swaps.seed % 4) // 6)
            if not self.exact or last:
                layout = swaps.for_even_split(layout)
            return swaps.for_exact_split(layout) if self.exact else layout

        return self._best(attempt, slots=kept.size, limit=limit, rival=kept)

    def improve(self, layout: np.ndarray) -> np.ndarray:
        swaps = Swaps(Traffic.fit(self.steps, ranks=self.ranks, doubt=self.doubt))
        return swaps.for_exact_split(layout) if self.exact else swaps.for_even_split(layout)

    def _best(
        self,
        attempt: Callable[[Swaps, np.ndarray, bool], np.ndarray],
        *,
        slots: int,
        limit: MoveLimit | None = None,
        rival: np.ndarray | None = None,
    ) -> np.ndarray:
        rng = np.random.default_rng(0)
        traffic = Traffic.fit(self.steps, ranks=self.ranks, doubt=self.doubt)
        judged = rng.permutation(self.steps)[: _JUDGED_EXACT_STEPS if self.exact else _JUDGED_STEPS]
        if self.exact:
            # Most layouts split the seen steps perfectly, so they are told apart on rougher ones.
            judged = np.concatenate([judged, traffic.sample(_JUDGED_EXACT_STEPS, rng, spread=2.0)])

        best, least = rival, np.inf if rival is None else mean_excess(rival, judged, exact=self.exact)
        weight = traffic.mean + DEVIATIONS * traffic.deviation
        rounds = np.clip(_TRIES_PER_LAYER // (tries_for(slots) * self.nodes), 2, _MOST_ROUNDS)
        rounds = max(2, rounds // 2) if self.exact else rounds
        for number in range(rounds):
            tried = weight * np.exp(self.jitter * rng.standard_normal(len(weight))) if number else weight
            layout = attempt(Swaps(traffic, limit, seed=number), tried, number == rounds - 1)
            excess = mean_excess(layout, judged, exact=self.exact)
            if excess < least:
                best, least, weight = layout, excess, tried
        assert best is not None
        return best
