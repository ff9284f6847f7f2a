"""The matrix A of the quadratic, whether it was given or is Z'Z + ridge * I."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.precision import EPSILON, LEAST_SQUARE
from quadroute.qp.problem.matrices import Matrix

_EQUILIBRATION_ROUNDS, _PROBES = 6, 2


@dataclass
class Hessian:
    """It keeps what one method has found out about A, for the next."""

    matrix: Matrix
    gram: bool
    ridge: float
    formed: np.ndarray | None = None  # (K, n, n): A itself, once a direct method has formed it
    probes: int = 0  # products spent on estimating the diagonal

    @property
    def size(self) -> int:
        return self.matrix.shape[1]

    def times(self, x: Tensor) -> Tensor:
        image = self.matrix.times(x)
        return self.pull_back(image, x) if self.gram else image

    def pull_back(self, image: Tensor, x: Tensor) -> Tensor:
        """Z' image + ridge * x."""
        product = self.matrix.transposed_times(image)
        return product.add_(x, alpha=self.ridge) if self.ridge else product

    def dense(self) -> Tensor:
        A = self.matrix.dense(self.gram)
        if self.gram:
            A.diagonal(dim1=1, dim2=2).add_(self.ridge)
        return A

    def take(self, problems: np.ndarray | Tensor, count: int) -> "Hessian":
        """What these problems, out of `count`, need."""
        if self.matrix.count == 1:
            return self
        return Hessian(self.matrix.take(problems, count), self.gram, self.ridge)

    def noise(self, count: int, seed: int = 0) -> Tensor:
        """Random rows that are the same on every run and leave the global generator alone."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(count, self.size, dtype=torch.float64, generator=generator).to(self.matrix.device)

    @cached_property
    def diagonal(self) -> Tensor:
        """(K, n): the diagonal, or for an operator a stand-in of about its size."""
        if self.formed is not None:
            return torch.tensor(self.formed.diagonal(0, 1, 2), device=self.matrix.device)
        if (known := self.matrix.diagonal(self.gram)) is not None:
            return self.without_underflow(known + self.ridge)
        rows, self.probes = self.times(self.noise(1)).abs(), 1
        if _is_even(rows):
            return rows.square().mean().sqrt().expand(1, self.size)
        if self.size <= 4 * _EQUILIBRATION_ROUNDS * _PROBES:
            self.probes += self.size
            return self.dense().diagonal(dim1=1, dim2=2)
        self.probes += _EQUILIBRATION_ROUNDS * _PROBES
        return self._equilibrate()

    def without_underflow(self, diagonal: Tensor) -> Tensor:
        """Take a column of Z whose square underflows for zero, provided that it is nothing beside another."""
        if not self.gram or not (lost := diagonal < LEAST_SQUARE).any():
            return diagonal
        missed = lost & (diagonal.amax(1, keepdim=True) * EPSILON**2 < LEAST_SQUARE)
        if missed.any() and (self.matrix.times(self.noise(1) * missed).abs() > 0).any():
            raise ValueError("the columns of Z are so short that Z'Z underflows; rescale Z and y")
        return diagonal.masked_fill(lost, 0)

    def _equilibrate(self) -> Tensor:
        """Ruiz's scaling, with row norms from random products. Each round halves the error's logarithm."""
        scale = torch.ones(1, self.size, dtype=torch.float64, device=self.matrix.device)
        for seed in range(1, _EQUILIBRATION_ROUNDS + 1):
            unit = torch.where(scale > 0, 1 / scale, 0)
            norms = self.times(self.noise(_PROBES, seed) * unit).square().mean(0, keepdim=True).sqrt()
            scale = (scale * norms).sqrt()
        return scale.square()


def _is_even(rows: Tensor) -> bool:
    """Whether one random product looks as it would if all variables had one scale."""
    sizes = rows[rows > 0]
    if not len(sizes):
        return True
    quartile = sizes.kthvalue(1 + len(sizes) // 4).values
    return bool(quartile > 0.01 * sizes.max() and sizes.min() * len(sizes) > 0.01 * quartile)
