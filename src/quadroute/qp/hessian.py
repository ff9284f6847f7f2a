"""The matrix A of the quadratic, whether it was given or is Z'Z + ridge * I."""

from collections import deque
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quadroute.qp.matrices import Matrix
from quadroute.qp.precision import EPSILON, LEAST_SQUARE

_EQUILIBRATION_ROUNDS, _PROBES = 6, 2


@dataclass(frozen=True)
class Hessian:
    matrix: Matrix
    gram: bool
    ridge: float
    log: deque[Tensor] | None = None  # takes each vector with its product, for a later warm start

    @property
    def size(self) -> int:
        return self.matrix.shape[1]

    def times(self, x: Tensor) -> Tensor:
        image = self.matrix.times(x)
        product = self.pull_back(image, x) if self.gram else image
        self.remember(x, product)
        return product

    def remember(self, x: Tensor, product: Tensor) -> None:
        if self.log is not None:
            self.log.append(torch.cat([x, product]))

    def forget(self) -> None:
        if self.log is not None:
            self.log.clear()

    def pull_back(self, image: Tensor, x: Tensor) -> Tensor:
        """Z' image + ridge * x."""
        product = self.matrix.transposed_times(image)
        return product.add_(x, alpha=self.ridge) if self.ridge else product

    def dense(self) -> Tensor:
        A = self.matrix.dense(self.gram)
        if self.gram:
            A.diagonal(dim1=1, dim2=2).add_(self.ridge)
        return A

    def take(self, problems: Tensor) -> "Hessian":
        return replace(self, matrix=self.matrix.take(problems))

    def noise(self, count: int, seed: int = 0) -> Tensor:
        """Random rows that are the same on every run and leave the global generator alone."""
        rows = torch.randn(
            count, self.size, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)
        )
        return rows.to(self.matrix.device)

    def diagonal(self) -> tuple[Tensor, int]:
        """The diagonal or a stand-in of about its size, and the products that it cost."""
        known = self.matrix.diagonal(self.gram)
        if known is not None:
            return self.without_underflow(known + self.ridge), 0
        rows = self.times(self.noise(1)).abs()
        if _is_even(rows):
            return rows.square().mean().sqrt().expand(1, self.size), 1
        if self.size <= 4 * _EQUILIBRATION_ROUNDS * _PROBES:
            return self.dense().diagonal(dim1=1, dim2=2), 1 + self.size
        return self._equilibrate(), 1 + _EQUILIBRATION_ROUNDS * _PROBES

    def without_underflow(self, diagonal: Tensor) -> Tensor:
        """Take a column of Z whose square underflows for zero, provided that it is nothing beside another."""
        if not self.gram or not (lost := diagonal < LEAST_SQUARE).any():
            return diagonal
        missed = lost & (diagonal.amax(1, keepdim=True) * EPSILON**2 < LEAST_SQUARE)
        if missed.any() and self.matrix.times(self.noise(1) * missed).abs().amax() > 0:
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
