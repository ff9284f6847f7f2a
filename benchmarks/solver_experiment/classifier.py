"""A small image classifier with one MoE layer, in which each image is a token."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from quadroute.layer.moe import MoE
from quadroute.routers.base import Router
from quadroute.routers.routing import Routing
from quadroute.routers.updates import update_balance

Examples = tuple[Tensor, Tensor]


class Classifier(nn.Module):
    """A linear stem, the experts with a residual connection, and a linear head."""

    def __init__(self, features: int, router: Router, *, width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.LayerNorm(width))
        self.moe = MoE(router, hidden=hidden)
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Routing]:
        x = self.stem(images)
        y, routing = self.moe(x)
        return self.head(x + y), routing

    def losses(self, examples: Examples) -> Tensor:
        """The cross-entropy of each (image, label)."""
        return functional.cross_entropy(self(examples[0])[0], examples[1], reduction="none")


def train_classifier(
    model: Classifier,
    train: Examples,
    *,
    epochs: int,
    stop_on: Examples | None,
    batch: int = 256,
    rate: float = 1e-3,
) -> None:
    """Train with AdamW. Given `stop_on`, end with the weights of the epoch that did best on it."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    lowest, best = torch.inf, model.state_dict()
    for _ in range(epochs):
        model.train()
        for rows in torch.randperm(len(train[0])).split(batch):
            logits, routing = model(train[0][rows])
            optimizer.zero_grad()
            (functional.cross_entropy(logits, train[1][rows]) + routing.loss).backward()
            optimizer.step()
            update_balance(model)
        model.eval()
        with torch.no_grad():
            if stop_on is not None and (loss := model.losses(stop_on).mean().item()) < lowest:
                lowest, best = loss, deepcopy(model.state_dict())
    model.load_state_dict(best)
