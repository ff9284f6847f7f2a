"""The routed part of one pretrained layer, as plain tensors that can be cut down and refitted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from quadroute import _compat
from quadroute.pretrained.model.families import Family
from quadroute.pretrained.model.gate import Gate

# Rows of one product: enough to run at full speed, few enough that its results stay in cache.
_ROWS = 1024


def _by_expert(experts: Tensor, num_experts: int) -> Iterator[tuple[int, Tensor]]:
    """For (tokens, k) choices, yield each expert with runs of the flat positions that name it."""
    flat = experts.flatten()
    counts = torch.bincount(flat, minlength=num_experts).tolist()
    for expert, slots in enumerate(flat.argsort(stable=True).split(counts)):
        if len(slots):
            yield from ((expert, run) for run in slots.split(_ROWS if flat.is_cpu else len(slots)))


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """A gate and its experts. Matrices are (experts, outputs, inputs), whatever the family stores."""

    gate: Gate
    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Callable[[Tensor], Tensor]

    @classmethod
    def of(cls, block: Any, family: Family, config: Any) -> "Mixture":
        experts = block.experts
        up, down = experts.gate_up_proj, experts.down_proj
        return cls(
            gate=Gate.of(getattr(block, family.router), family, config),
            up=up.mT if family.transposed else up,
            down=down.mT if family.transposed else down,
            up_bias=getattr(experts, "gate_up_proj_bias", None),
            down_bias=getattr(experts, "down_proj_bias", None),
            activation=_compat.experts_activation(experts),
        )

    def tensors(self, family: Family) -> dict[str, Tensor]:
        """Undo `of`: the weights under their names in the family's block."""
        tensors = {
            f"{family.router}.weight": self.gate.weight,
            f"{family.router}.{family.bias}": self.gate.bias,
            "experts.gate_up_proj": self.up.mT if family.transposed else self.up,
            "experts.down_proj": self.down.mT if family.transposed else self.down,
            "experts.gate_up_proj_bias": self.up_bias,
            "experts.down_proj_bias": self.down_bias,
        }
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def keep(self, experts: Tensor, top_k: int) -> "Mixture":
        """The same mixture with only `experts`, in that order."""
        names = [name for name in ("up", "down", "up_bias", "down_bias") if getattr(self, name) is not None]
        tensors = {name: getattr(self, name).index_select(0, experts.to(self.up.device)) for name in names}
        return replace(self, gate=self.gate.keep(experts, top_k), **tensors)

    def scaled(self, scales: Tensor) -> "Mixture":
        """Multiply each expert's output by its scale."""
        down = torch.stack([(m.float() * s).to(m.dtype) for m, s in zip(self.down, scales, strict=True)])
        bias = None if self.down_bias is None else (self.down_bias * scales[:, None]).to(down.dtype)
        return replace(self, down=down, down_bias=bias)

    def neurons(self, expert: int, x: Tensor) -> Tensor:
        """What an expert's down projection receives."""
        return self.activation(
            linear(x, self.up[expert], None if self.up_bias is None else self.up_bias[expert])
        )

    def project(self, expert: int, neurons: Tensor) -> Tensor:
        return linear(neurons, self.down[expert], None if self.down_bias is None else self.down_bias[expert])

    def outputs(self, x: Tensor, experts: Tensor) -> Tensor:
        """(tokens, k, width): the unweighted outputs of the (tokens, k) `experts`."""
        outputs = x.new_empty(experts.numel(), x.shape[1])
        for expert, slots in _by_expert(experts, self.gate.num_experts):
            inputs = x.index_select(0, slots // experts.shape[1])
            outputs.index_copy_(0, slots, self.project(expert, self.neurons(expert, inputs)))
        return outputs.unflatten(0, experts.shape)

    def runs(self, x: Tensor) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
        """Route x. Yield an expert, some of its tokens, their (tokens, 1) weights and its neurons on them."""
        experts, weights = self.gate.route(self.gate.logits(x))
        weights = weights.to(x.dtype).view(-1, 1)
        for expert, slots in _by_expert(experts, self.gate.num_experts):
            tokens = slots // self.gate.top_k
            yield expert, tokens, weights[slots], self.neurons(expert, x.index_select(0, tokens))

    def __call__(self, x: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert, tokens, weights, neurons in self.runs(x):
            total.index_add_(0, tokens, self.project(expert, neurons).mul_(weights))
        return total
