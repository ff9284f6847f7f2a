"""Fit by columns: each column of a mixing matrix W is a simplex least-squares problem, and ZW routes."""

import torch
from torch import Tensor

from quadroute.fitting.probe import Scores


def column_problem(scores: Scores, *, temperature: float, ridge: float) -> tuple[Tensor, Tensor]:
    """A, (E, E), and one row of b for each expert e, for the mean of (Zw - Y[:, e])^2 and a ridge.

    Z holds the router's probabilities and Y is softmax(-loss / temperature). The ridge pulls W toward the
    identity, which is the router as it was, and is relative to the mean diagonal of Z'Z.
    """
    Z, Y = scores.preferences, torch.softmax(-scores.by_expert / temperature, dim=1)
    gram = Z.T @ Z / len(Z)
    damping = ridge * gram.diagonal().mean() * torch.eye(len(gram)).to(gram)
    return gram + damping, Y.T @ Z / len(Z) + damping
