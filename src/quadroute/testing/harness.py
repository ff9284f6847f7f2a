"""What the checks share: copies of a router, batches, training steps and comparisons."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quadroute.routers.base import Router
from quadroute.routers.routing import Routing
from quadroute.routers.seats import Seats

ROWS, LENGTH = 4, 24


@dataclass(frozen=True)
class Trial:
    original: Router
    rebuilt: Router
    vocab_size: int

    @property
    def device(self) -> torch.device:
        return self.original.load_tally.sums.device

    def router(self, training: bool = True, steps: int = 2) -> Router:
        """A float32 copy that has had some balance updates, so that its state matters."""
        router = deepcopy(self.original).float().train()
        router.forget_counts()
        for module in router.modules():
            if isinstance(module, Seats):
                module.warns = False  # These batches are small on purpose.
        for seed in range(steps):
            step(router, *self.batch(100 + seed))
            update(router)
        router.zero_grad()
        return router.train(training)

    def both_modes(self) -> tuple[Router, Router]:
        return self.router(), self.router(training=False)

    def batch(self, seed: int = 0, rows: int = ROWS, length: int = LENGTH) -> tuple[Tensor, Tensor]:
        """Features that bfloat16 holds exactly, leaning one way so that loads are uneven, and token ids."""
        draw: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed), "device": "cpu"}
        x = torch.randn(rows, length, self.original.dim, **draw) + torch.randn(self.original.dim, **draw)
        ids = torch.randint(self.vocab_size, (rows, length), **draw)
        return x.bfloat16().float().to(self.device), ids.to(self.device)


def route(router: Router, x: Tensor, ids: Tensor, **given: Any) -> Routing:
    torch.manual_seed(0)
    return router(x, token_ids=ids, **given)


def task_loss(routing: Routing) -> Tensor:
    return (routing.weights * (routing.experts + 1).sin()).sum()


def step(router: Router, x: Tensor, ids: Tensor, **given: Any) -> Routing:
    routing = route(router, x, ids, **given)
    (task_loss(routing) + routing.loss).backward()
    return routing


@torch.no_grad()
def update(router: Router) -> None:
    """`update_balance` without its all-reduce, so that one rank of a job can check a router alone."""
    router.balance(*router.take_counts())


def state(router: Router) -> list[Tensor]:
    named = (*router.named_parameters(), *router.named_buffers())
    return [tensor.detach().clone() for name, tensor in named if not name.endswith("options_record")]


def gradients(router: Router) -> list[Any]:
    return [parameter.grad for parameter in router.parameters() if parameter.requires_grad]


def require(holds: Any, reason: str) -> None:
    if not holds:
        raise AssertionError(reason)


def equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return all(torch.equal(one, other) for one, other in zip(first, second, strict=True))


def close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)


def alike(first: Routing, second: Routing, here: Any = ..., there: Any = ...) -> bool:
    """Whether the tokens `here` in one routing get the experts and weights of those `there` in another."""
    same = torch.equal(first.experts[here].flatten(), second.experts[there].flatten())
    return same and close(first.weights[here].flatten(), second.weights[there].flatten())
