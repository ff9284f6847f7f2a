"""First-order methods for min 1/2 x'Ax - b'x on the simplex. Each iterate costs one product with A."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor


@dataclass(frozen=True)
class Problems:
    """`b` is (m, n), and `A` is (n, n) or (m, n, n)."""

    A: Tensor
    b: Tensor

    def gradient(self, x: Tensor) -> Tensor:
        return (x[..., None, :] @ self.A)[..., 0, :] - self.b

    def objective(self, x: Tensor) -> Tensor:
        return 0.5 * (x * (self.gradient(x) - self.b)).sum(-1)

    def centre(self) -> Tensor:
        return torch.full_like(self.b, 1 / self.b.shape[1])

    def safe_step(self) -> Tensor:
        """One over the largest curvature inside the simplex. The rivals get it for free."""
        centring = torch.eye(self.b.shape[1]).to(self.A) - 1 / self.b.shape[1]
        return 1 / torch.linalg.eigvalsh(centring @ self.A @ centring)[..., -1:]


def project(v: Tensor) -> Tensor:
    """The nearest point of the simplex."""
    partial_sums = v.sort(descending=True).values.cumsum(-1)
    threshold = ((partial_sums - 1) / torch.arange(1, v.shape[-1] + 1).to(v)).amax(-1, keepdim=True)
    return (v - threshold).clamp_min(0)


def projected_gradient(problems: Problems, rate: Tensor) -> Iterator[Tensor]:
    x, step = problems.centre(), rate * problems.safe_step()
    while True:
        x = project(x - step * problems.gradient(x))
        yield x


def softmax_descent(problems: Problems, rate: Tensor) -> Iterator[Tensor]:
    x, logits, step = problems.centre(), torch.zeros_like(problems.b), rate * problems.safe_step()
    while True:
        logits = logits - step * _logit_gradient(problems, x)
        x = logits.softmax(-1)
        yield x


def adam(problems: Problems, rate: Tensor) -> Iterator[Tensor]:
    """Adam on softmax logits, written out because each rate needs its own learning rate."""
    x = problems.centre()
    logits = mean = square = torch.zeros_like(problems.b)
    for step in count(1):
        gradient = _logit_gradient(problems, x)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        logits = logits - rate * mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-16)
        x = logits.softmax(-1)
        yield x


def _logit_gradient(problems: Problems, x: Tensor) -> Tensor:
    gradient = problems.gradient(x)
    return x * (gradient - (x * gradient).sum(-1, keepdim=True))


@dataclass(frozen=True)
class Rival:
    """`iterates` takes all of `rates` at once, as a leading axis."""

    iterates: Callable[[Problems, Tensor], Iterator[Tensor]]
    rates: tuple[float, ...]


RIVALS = {
    "projected gradient": Rival(projected_gradient, (1.0, 1.2, 1.4, 1.6, 1.8, 2.0, 3.0, 5.0)),
    "softmax descent": Rival(softmax_descent, tuple(2 ** (power / 2) for power in range(17))),
    "Adam": Rival(adam, tuple(2.0**power for power in range(-7, 3))),
}
