"""What one layer's loads are likely to be, judged from the steps that were seen."""

from dataclasses import dataclass

import numpy as np

FACTORS = 14
# A plan that trusts the seen steps fully cancels their accidents. So each expert also varies by itself, by
# this share of its seen variance, and by a drift.
_OWN_VARIANCE = 0.04


@dataclass(frozen=True)
class Traffic:
    """Loads, in units of an even rank's, as `mean + factors @ shared + sqrt(noise) * own`.

    `shared` and `own` are uncorrelated, with variance 1. So `factors`, (experts, FACTORS), says which experts
    are busy together.
    """

    mean: np.ndarray
    factors: np.ndarray
    noise: np.ndarray

    @classmethod
    def fit(cls, steps: np.ndarray, *, ranks: int, drift: float, drift_power: float) -> "Traffic":
        """Steps count equally. An expert drifts by `drift * load**drift_power`; the mean load is 1."""
        experts = steps.shape[1]
        totals = steps.sum(1, keepdims=True)
        relative = np.divide(steps * experts, totals, out=np.ones_like(steps), where=totals > 0)
        mean = relative.mean(0)
        deviations = (relative - mean) / max(len(steps) - 1, 1) ** 0.5

        _, sizes, directions = np.linalg.svd(deviations, full_matrices=False)
        components = directions.T * sizes
        factors = np.zeros((experts, FACTORS))
        factors[:, : len(sizes)] = components[:, :FACTORS]
        added = _OWN_VARIANCE * np.square(deviations).sum(0) + (drift * (mean + 0.1) ** drift_power) ** 2
        noise = np.square(components[:, FACTORS:]).sum(1) + added
        unit = ranks / experts
        return cls(mean * unit, factors * unit, noise * unit**2)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.square(self.factors).sum(1) + self.noise)

    def sample(self, count: int, rng: np.random.Generator, *, spread: float = 1.0) -> np.ndarray:
        """Steps of (count, experts) that might come, with `spread` times the deviations."""
        shared = rng.standard_normal((count, FACTORS)) @ self.factors.T
        own = rng.standard_normal((count, len(self.mean))) * np.sqrt(self.noise)
        return np.maximum(self.mean + spread * (shared + own), 0)
