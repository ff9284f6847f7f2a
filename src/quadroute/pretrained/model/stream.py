"""Run a stock model with one decoder layer in memory at a time.

Embedding, masks, rotary tables, attention and the output head are all transformers' own code: the model is
called with stand-ins for its layers, which note what a real layer would have been given.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from quadroute.pretrained.calibration.batches import Batches
from quadroute.pretrained.mixture import Mixture
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.runtime.progress import track

MIXTURE_TOKENS = 8192
HEAD_TOKENS = 128


def _limit_kernel_caches() -> None:
    """PyTorch and oneDNN each keep 1,024 CPU kernels, one for each shape, and experts never repeat one.

    Full, those caches hold most of a gigabyte. They read their size when they are first used.
    """
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")


class _StandIn(nn.Module):
    """Takes the place of a layer or of its experts: keeps its arguments, and gives a set answer."""

    def __init__(self, answer: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.answer = answer

    def forward(self, hidden: Tensor, *_: Any, **options: Any) -> Tensor:
        self.given, self.options = hidden, options
        return self.answer(hidden)


@contextmanager
def _swapped(module: Any, name: str, substitute: nn.Module) -> Iterator[Any]:
    original = getattr(module, name)
    setattr(module, name, substitute)
    try:
        yield substitute
    finally:
        setattr(module, name, original)


@dataclass(frozen=True)
class Layer:
    """A decoder layer with its weights. Its output is `rest + gain * mixture(inputs)`."""

    module: Any
    block: Any | None
    mixture: Mixture | None  # None in a dense layer
    gain: float
    options: Callable[[int], dict[str, Any]]  # masks and positions, for a window length

    def with_mixture(self, mixture: Mixture) -> "Layer":
        return replace(self, mixture=mixture)

    def run_stock(self, hidden: Tensor, length: int) -> Tensor:
        return self.module(hidden.unflatten(0, (-1, length)), **self.options(length)).flatten(0, 1)

    def split(self, hidden: Tensor, batches: Batches) -> tuple[Tensor, Tensor]:
        """The output without the routed experts, and those experts' inputs."""
        rest, inputs = torch.empty_like(hidden), torch.empty_like(hidden)
        with _swapped(self.block, "experts", _StandIn(torch.zeros_like)) as experts:
            for span, length in batches.spans():
                rest[span] = self.run_stock(hidden[span], length)
                inputs[span] = experts.given
        return rest, inputs

    def finish(self, rest: Tensor, inputs: Tensor) -> Tensor:
        """Add the routed experts' part to `rest`, in place."""
        assert self.mixture is not None
        for total, x in zip(rest.split(MIXTURE_TOKENS), inputs.split(MIXTURE_TOKENS), strict=True):
            total.add_(self.mixture(x), alpha=self.gain)
        return rest

    def __call__(self, hidden: Tensor, batches: Batches) -> Tensor:
        if self.mixture is None:
            return torch.cat([self.run_stock(hidden[span], length) for span, length in batches.spans()])
        return self.finish(*self.split(hidden, batches))


class Stream:
    """A checkpoint of a known family, ready to run on `device`. Embedding and head stay in memory."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.family, self.device = checkpoint, checkpoint.family, device
        checkpoint.check_weights()
        _limit_kernel_caches()
        self.model = deepcopy(checkpoint.skeleton).requires_grad_(False)
        self._empty_layers = self.model.model.layers
        self.model.model.layers = nn.ModuleList(_StandIn(lambda x: x) for _ in self._empty_layers)
        self._options: dict[int, list[dict[str, Any]]] = {}
        self._load_ends()

    def __len__(self) -> int:
        return len(self._empty_layers)

    def _read(self, module: nn.Module, prefix: str) -> dict[str, Tensor]:
        tensors = self.checkpoint.read(module.state_dict(prefix=prefix))
        exact = self.model._get_dtype_plan(self.checkpoint.dtype)
        return {
            name.removeprefix(prefix): tensor.to(
                self.device, torch.float32 if any(part in name for part in exact) else self.checkpoint.dtype
            )
            for name, tensor in tensors.items()
        }

    def _load_ends(self) -> None:
        tensors = self._read(self.model, "")
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        self.model.load_state_dict(tensors, assign=True)
        # Rotary tables are computed, not stored, so the skeleton's are empty.
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config).to(self.device)

    def layer(self, index: int) -> Layer:
        config = self.model.config
        module = deepcopy(self._empty_layers[index], {id(config): config})
        module.load_state_dict(self._read(module, f"model.layers.{index}."), assign=True)
        block = self.family.moe_block(module)
        return Layer(
            module,
            block,
            None if block is None else Mixture.of(block, self.family, config),
            getattr(config, "residual_multiplier", 1.0),
            lambda length: self._layer_options(length)[index],
        )

    def _layer_options(self, length: int) -> list[dict[str, Any]]:
        if length not in self._options:
            self.model.model(torch.zeros(1, length, dtype=torch.long, device=self.device), use_cache=False)
            self._options[length] = [layer.options for layer in self.model.model.layers]
        return self._options[length]

    def embed(self, ids: Tensor) -> Tensor:
        """(positions, width): what the first layer receives."""
        self.model.model(ids[:, None], use_cache=False)
        return self.model.model.layers[0].given[:, 0]

    def run(self, batches: Batches, description: str, load: Callable[[int], Layer] | None = None) -> Tensor:
        """The last layer's output at the scored positions. `load` may supply edited layers."""
        hidden = self.embed(batches.ids)
        for index in track(range(len(self)), description):
            hidden = (load or self.layer)(index)(hidden, batches)
        return hidden[batches.predicts]

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits from the last layer's output."""
        with _swapped(self.model.model, "layers", nn.ModuleList([_StandIn(lambda _: hidden[:, None])])):
            output = self.model(inputs_embeds=hidden[:, None], use_cache=False, output_router_logits=False)
        return output.logits[:, 0].float()

    def predictions(self, hidden: Tensor) -> Iterator[Tensor]:
        """Logits, a few rows at a time: all at once they would be larger than a layer."""
        return map(self.logits, hidden.split(HEAD_TOKENS))
