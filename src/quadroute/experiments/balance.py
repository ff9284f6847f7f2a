"""Measures of how evenly tokens are spread. `load` is (..., experts), and each measure is (...)."""

from torch import Tensor


def load_cv(load: Tensor) -> Tensor:
    """The standard deviation of the loads over their mean."""
    return load.std(-1, correction=0) / load.mean(-1)


def max_violation(load: Tensor) -> Tensor:
    """(largest load - mean) / mean."""
    return load.amax(-1) / load.mean(-1) - 1
