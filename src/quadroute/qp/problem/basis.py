"""Eliminate Bx = c from one problem: each independent row gives one basic variable in terms of the others."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quadroute.qp.problem.quadratic import Quadratic


@dataclass(frozen=True)
class Basis:
    """`rows` = `mixing` @ B is the identity in the columns `basics`."""

    basics: Tensor
    rows: Tensor
    mixing: Tensor
    dependent: float

    def multipliers(self, gradient: Tensor) -> Tensor:
        return -gradient[:, self.basics] @ self.mixing

    def finest_multipliers(self, problem: Quadratic, gradient: Tensor) -> Tensor:
        """On the simplex, a bound variable of smaller scale than any free one pins v more finely."""
        v = self.multipliers(gradient)
        if not problem.settings.simplex:
            return v
        finer = problem.allowed & (problem.scale < problem.scale[:, self.basics])
        return torch.where(finer, -gradient, v).amax(1, keepdim=True).maximum(v)

    def reduce(self, gradient: Tensor) -> Tensor:
        """Each variable's slope when the basic ones move with it."""
        return gradient - gradient[:, self.basics] @ self.rows

    def complete(self, step: Tensor) -> Tensor:
        """Set the basic entries of a step so that it leaves Bx unchanged."""
        step = step.index_fill(1, self.basics, 0.0)
        return step.index_copy_(1, self.basics, -step @ self.rows.T)

    def restore(self, problem: Quadratic, x: Tensor) -> Tensor:
        """Move the basic variables so that Bx = c. Those that only rounding keeps from zero become zero."""
        B = problem.B[0]
        values = x[:, self.basics] + (problem.c - x @ B.T) @ self.mixing.T
        noise = problem.settings.precision.cancelled * (x.abs() @ B.abs().T) @ self.mixing.abs().T
        return x.index_copy(1, self.basics, values * (values.abs() > noise))

    def exchange(self, row: int, entering: int) -> "Basis":
        basics, rows, mixing = self.basics.clone(), self.rows.clone(), self.mixing.clone()
        basics[row] = entering
        _eliminate(rows, mixing, rows.abs(), row, entering, self.dependent)
        return Basis(basics, rows, mixing, self.dependent)


def choose_basis(problem: Quadratic, preference: Tensor) -> Basis:
    """Take basic variables where `preference` is positive; on a face where B loses rank, others too."""
    rows = problem.B[0] * problem.allowed
    mixing, terms = torch.eye(len(rows), dtype=rows.dtype, device=rows.device), rows.abs()
    # A column of small scale cannot swamp the others' curvature, and a large x is slow to reach zero.
    weights = (0.01 + preference[0] / preference.max().clamp(min=1e-300)) / problem.scale[0]
    kept, basics = [], []
    for row in range(len(rows)):
        merit = rows[row].abs() * weights
        on_face = merit * (preference[0] > 0)
        merit = on_face if on_face.any() else merit
        if merit.any():
            kept.append(row)
            basics.append(int(merit.argmax()))
            _eliminate(rows, mixing, terms, row, basics[-1], problem.settings.precision.dependent)
    columns = torch.tensor(basics, dtype=torch.long, device=rows.device)
    return Basis(columns, rows[kept], mixing[kept], problem.settings.precision.dependent)


def _eliminate(rows: Tensor, mixing: Tensor, terms: Tensor, row: int, column: int, dependent: float) -> None:
    """One Gauss-Jordan step in place. `terms` holds the size of what each entry was made from."""
    pivot = float(rows[row, column])
    rows[row] /= pivot
    mixing[row] /= pivot
    terms[row] /= abs(pivot)
    if len(rows) > 1:
        factors = rows[:, column, None].clone()
        factors[row] = 0.0
        change = factors * rows[row]
        rows -= change
        terms += change.abs()
        mixing -= factors * mixing[row]
        rows *= rows.abs() > dependent * terms
