"""What one layer's loads are likely to be, judged from the steps that were seen."""

from dataclasses import dataclass

import numpy as np

FACTORS = 15
# A plan that trusts the seen steps fully cancels their accidents. So each expert also varies by itself:
# by this share of its seen variance, and by a drift of this much for an expert of average load.
_OWN_VARIANCE = 0.1
_DRIFT = 0.08
_DRIFT_POWER = 0.75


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
    def fit(cls, steps: np.ndarray, *, ranks: int) -> "Traffic":
        """`steps` is (steps, experts). Each counts equally, whatever its number of tokens."""
        experts = steps.shape[1]
        totals = steps.sum(1, keepdims=True)
        relative = np.divide(steps * experts, totals, out=np.ones_like(steps), where=totals > 0)
        mean = relative.mean(0)
        deviations = (relative - mean) / max(len(steps) - 1, 1) ** 0.5
        variance = np.square(deviations).sum(0)

        _, sizes, directions = np.linalg.svd(deviations, full_matrices=False)
        factors = np.zeros((experts, FACTORS))
        factors[:, : len(sizes)] = (sizes[:FACTORS, None] * directions[:FACTORS]).T * (
            1 - _OWN_VARIANCE
        ) ** 0.5
        drift = _DRIFT * (mean + 0.1) ** _DRIFT_POWER
        noise = variance - np.square(factors).sum(1) + drift**2
        unit = ranks / experts
        return cls(mean * unit, factors * unit, noise * unit**2)

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.square(self.factors).sum(1) + self.noise)

    def scaled(self, spread: float) -> "Traffic":
        """The same mean, with `spread` times the deviations."""
        return Traffic(self.mean, self.factors * spread, self.noise * spread**2)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Steps of (count, experts) that might come."""
        shared = rng.standard_normal((count, FACTORS)) @ self.factors.T
        own = rng.standard_normal((count, len(self.mean))) * np.sqrt(self.noise)
        return np.maximum(self.mean + shared + own, 0)
