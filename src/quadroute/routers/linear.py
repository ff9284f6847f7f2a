"""The base of routers that score experts by a linear map and correct the pick with a bias."""

import torch
from torch import Tensor, nn

from quadroute.routers.balancers import LossFreeBias
from quadroute.routers.base import Router


class LinearRouter(Router):
    """Holds `weight` of (E, dim), and a float32 `bias` that only `balance` moves."""

    bias: Tensor

    def __init__(self, dim: int, num_experts: int, *, top_k: int) -> None:
        super().__init__(dim, num_experts, top_k=top_k)
        self.weight = nn.Parameter(torch.empty(num_experts, dim))
        self.register_buffer("bias", torch.empty(num_experts, dtype=torch.float32))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.normal_(self.weight, std=0.02)
        self.bias.zero_()

    def logits(self, x: Tensor) -> Tensor:
        """(T, E) in float32, even under autocast: in bfloat16, near scores tie."""
        with torch.autocast(x.device.type, enabled=False):
            return x.float() @ self.weight.float().T

    def nudge_bias(self, load: Tensor, rate: float) -> None:
        """The loss-free correction: a fixed step against each expert's excess load."""
        LossFreeBias(rate).update(self.bias, load)
