"""Rows of B that only rounding to float32 keeps from being redundant.

Taken at its word, such a row is one more constraint, made of noise, and it can move x anywhere.
"""

import numpy as np

from quadroute.qp.problem.problem import Problem

_ROUNDING, _BALANCING_ROUNDS = 1e-6, 3


def without_redundant_rows(problem: Problem) -> Problem:
    """The problem with such rows set to zero, or `problem` itself if it has none."""
    B, c = problem.B, problem.c
    if not problem.settings.single or B is None or c is None or (kept := _independent_rows(B)).all():
        return problem
    return problem._replace(B=B * kept[:, :, None], c=c * kept.repeat(len(c) // len(B), 0))


def _independent_rows(B: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on a stack, once the units of its rows and columns are taken out."""
    B = np.nan_to_num(B, posinf=0.0, neginf=0.0)
    for axis in (1, 2) * _BALANCING_ROUNDS:
        B /= np.linalg.norm(B, axis=axis, keepdims=True).clip(min=1e-300)
    kept = np.empty(B.shape[:2], bool)
    for k in range(B.shape[1]):
        row, earlier = B[:, k : k + 1], B[:, :k]
        for _ in range(2):
            row -= row @ earlier.mT @ earlier
        length = np.linalg.norm(row, axis=2, keepdims=True)
        row *= (length > _ROUNDING) / length.clip(min=_ROUNDING)
        kept[:, k] = length[:, 0, 0] > _ROUNDING
    return kept
