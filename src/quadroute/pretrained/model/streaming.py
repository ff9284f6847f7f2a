"""Run a stock model with one decoder layer in memory at a time. `Stream.walk` is the one walk over them.

Embedding, masks, rotary tables, attention and the output head are all transformers' own code: the model is
called with stand-ins for its layers, which note what a real layer would have been given.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from quadroute import _compat
from quadroute.pretrained.model.batches import Batches
from quadroute.pretrained.model.checkpoint import EMBEDDING, HEAD, Checkpoint
from quadroute.pretrained.model.cpu_float32 import WideProducts
from quadroute.pretrained.model.mixture import Mixture
from quadroute.pretrained.model.weight_checks import check_weights
from quadroute.runtime import processes
from quadroute.runtime.errors import InputError
from quadroute.runtime.progress import track

MIXTURE_TOKENS = 8192
HEAD_TOKENS = 128

Edit = Callable[[int, Mixture], Mixture]


class NotFiniteError(InputError):
    @classmethod
    def at(cls, place: str, dtype: torch.dtype) -> "NotFiniteError":
        overflow = 'float16 overflows at 65,504; try "dtype": "bfloat16" in its config.json'
        cause = overflow if dtype == torch.float16 else "its weights are damaged"
        return cls(f"{place} gives NaN or infinity: {cause}")


def finite_logits(logits: Tensor, checkpoint: Checkpoint) -> Tensor:
    if not logits.isfinite().all():
        raise NotFiniteError.at(f"the output of {checkpoint.name}", checkpoint.dtype)
    return logits


def unedited(index: int, mixture: Mixture) -> Mixture:
    return mixture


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
class MoELayer:
    """A layer, run as far as its routed experts. Its output is `rest + gain * mixture(inputs)`."""

    model: str
    index: int
    mixture: Mixture
    gain: float
    rest: Tensor  # (positions, width)
    inputs: Tensor

    def at(self, positions: Tensor) -> "MoELayer":
        """A copy, on some of the tokens."""
        return replace(self, rest=self.rest[positions], inputs=self.inputs[positions])

    def finish(self) -> Tensor:
        """The output, which overwrites `rest`."""
        for total, x in zip(self.rest.split(MIXTURE_TOKENS), self.inputs.split(MIXTURE_TOKENS), strict=True):
            total.add_(self.mixture(x), alpha=self.gain)
        return self.checked(self.rest)

    def checked(self, output: Tensor) -> Tensor:
        # Every process must learn of it, or the others would wait for the one that stopped.
        if not all(processes.gathered(bool(output.isfinite().all()))):
            raise NotFiniteError.at(f"layer {self.index} of {self.model}", output.dtype)
        return output


class Stream:
    """A checkpoint of a known family, ready to run on `device`. Embedding and head stay in memory."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.family, self.device = checkpoint, checkpoint.family, device
        check_weights(checkpoint)
        self.model = deepcopy(checkpoint.skeleton).requires_grad_(False)
        self._empty_layers = self.model.model.layers
        self.model.model.layers = nn.ModuleList(_StandIn(lambda x: x) for _ in self._empty_layers)
        self._options: dict[int, list[dict[str, Any]]] = {}  # each layer's masks and positions, by length
        self._load_ends()

    def __len__(self) -> int:
        return len(self._empty_layers)

    def _read(self, module: nn.Module, prefix: str) -> dict[str, Tensor]:
        tensors = self.checkpoint.read(module.state_dict(prefix=prefix))
        exact = _compat.float32_names(self.model, self.checkpoint.dtype)
        return {
            name.removeprefix(prefix): tensor.to(
                self.device, torch.float32 if any(part in name for part in exact) else self.checkpoint.dtype
            )
            for name, tensor in tensors.items()
        }

    def _load_ends(self) -> None:
        tensors = self._read(self.model, "")
        # A model that ties the two may store either.
        either = tensors[EMBEDDING if EMBEDDING in tensors else HEAD]
        tensors = {EMBEDDING: either, HEAD: either} | tensors
        self.model.load_state_dict(tensors, assign=True)
        # Rotary tables are computed, not stored, so the skeleton's are empty.
        self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config).to(self.device)

    def layer(self, index: int) -> Any:
        """The stock decoder layer, with its weights."""
        config = self.model.config
        module = deepcopy(self._empty_layers[index], {id(config): config})
        module.load_state_dict(self._read(module, f"model.layers.{index}."), assign=True)
        return module

    def mixture(self, module: Any) -> Mixture:
        return Mixture.of(self.family.moe_block(module), self.family, self.model.config)

    def run_stock(self, module: Any, index: int, hidden: Tensor, length: int) -> Tensor:
        """The output of layer `index`, given as `module`, on windows of `length` laid end to end."""
        if length not in self._options:
            self.model.model(torch.zeros(1, length, dtype=torch.long, device=self.device), use_cache=False)
            self._options[length] = [layer.options for layer in self.model.model.layers]
        return module(hidden.unflatten(0, (-1, length)), **self._options[length][index]).flatten(0, 1)

    def embed(self, ids: Tensor) -> Tensor:
        """(positions, width): what the first layer receives."""
        self.model.model(ids[:, None], use_cache=False)
        return self.model.model.layers[0].given[:, 0]

    def walk(
        self,
        batches: Batches,
        description: str,
        visit: Callable[[MoELayer], Tensor] = MoELayer.finish,
        *,
        edit: Edit = unedited,
        after: tuple[int, Tensor] | None = None,
    ) -> Tensor:
        """Run every layer in turn, and return the last one's output at the scored positions.

        `edit` may change an MoE layer's mixture. `visit` then sees the layer, and returns its output.
        `after` is a layer's number and its output, to go on from.
        """

        def step(index: int, hidden: Tensor) -> Tensor:
            module = self.layer(index)
            if (block := self.family.moe_block(module)) is None:
                return torch.cat([self.run_stock(module, index, hidden[s], n) for s, n in batches.spans()])
            rest, inputs = torch.empty_like(hidden), torch.empty_like(hidden)
            with _swapped(block, "experts", _StandIn(torch.zeros_like)) as experts:
                for span, length in batches.spans():
                    rest[span] = self.run_stock(module, index, hidden[span], length)
                    inputs[span] = experts.given
            gain = getattr(self.model.config, "residual_multiplier", 1.0)
            return visit(
                MoELayer(self.checkpoint.name, index, edit(index, self.mixture(module)), gain, rest, inputs)
            )

        done, hidden = after or (-1, self.embed(batches.ids))
        for index in track(range(done + 1, len(self)), description):
            with WideProducts():
                hidden = step(index, hidden)
        return hidden[batches.predicts]

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits from the last layer's output."""
        with _swapped(self.model.model, "layers", nn.ModuleList([_StandIn(lambda _: hidden[:, None])])):
            output = self.model(inputs_embeds=hidden[:, None], use_cache=False, output_router_logits=False)
        return output.logits[:, 0].float()

    def predictions(self, hidden: Tensor) -> Iterator[Tensor]:
        """Logits, a few rows at a time: all at once they would be larger than a layer."""
        for rows in hidden.split(HEAD_TOKENS):
            with WideProducts():
                logits = self.logits(rows)
            yield logits
