"""Carry token ids in to a transformers model's swapped routers, and their losses out.

Stock routers see hidden states alone. A `Call` travels as a keyword argument, from the model through each
decoder layer to its attention, which hands it to the layer's gate. Gradient checkpointing keeps a layer's
arguments, so each recomputation sees its own call, however many forward passes came since.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from quadroute.layer.auxiliary import carry_loss
from quadroute.routers.base import Router

_KEY = "quadroute_call"
_LEADING_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache")
_IGNORED_LABEL = -100


class Call:
    """One forward pass of the model."""

    def __init__(self, *, as_tuple: bool = False) -> None:
        self.as_tuple = as_tuple
        self.shape: tuple[int, ...] = ()
        self.token_ids: Tensor | None = None
        self.positions: Tensor | None = None
        self.mask: Tensor | None = None
        self.losses: list[Tensor] | None = None  # a list only while the language model's first pass runs
        self.detached = False  # whether a layer ran with no graph, as under reentrant checkpointing
        self.loss_gradient: Tensor | None = None


class SwappedGate(nn.Module):
    """Stands where the stock router stood."""

    def __init__(self, router: Router, scale: float) -> None:
        super().__init__()
        self.router, self.scale = router, scale
        self.call: Call | None = None
        # The stock router's name with another shape: stock loading then fails, and does not route at random.
        self.register_buffer("weight", torch.zeros(1))

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        call, self.call = self.call, None
        if call is None:
            raise RuntimeError("a swapped router needs the token ids; call the model, not one of its layers")
        routing = self.router(
            hidden.reshape(*call.shape, -1),
            token_ids=call.token_ids,
            positions=call.positions,
            mask=call.mask,
        )
        weights = routing.weights.flatten(0, 1)
        if call.losses is not None:
            call.losses.append(routing.loss)
            call.detached |= not torch.is_grad_enabled()
        elif call.loss_gradient is not None:
            weights = carry_loss(weights, routing.loss, call.loss_gradient)
        # Not every experts back end can skip a slot, so an empty one goes to expert 0, at weight zero.
        experts = routing.experts.flatten(0, 1).clamp(min=0)
        # Blocks read the weights and, from one end or the other, the experts. None reads the logits.
        return experts, (weights * self.scale).to(hidden.dtype), experts


def connect(model: Any, gates: dict[int, SwappedGate]) -> None:
    """Add the hooks that carry a `Call` to the gate of each numbered layer."""
    model.register_forward_pre_hook(_open_call, with_kwargs=True)
    model.register_forward_hook(_close_call, with_kwargs=True)
    model.base_model.register_forward_pre_hook(_describe_tokens, with_kwargs=True)
    for index, layer in enumerate(model.base_model.layers):
        layer.self_attn.register_forward_pre_hook(partial(_hand_over, gates.get(index)), with_kwargs=True)


def _open_call(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("output_router_logits") or model.config.output_router_logits:
        raise ValueError("swapped routers record no logits; their loss is in the output's aux_loss and loss")
    wants_dict = kwargs.get("return_dict")
    call = Call(as_tuple=not (model.config.return_dict if wants_dict is None else wants_dict))
    call.losses = []
    return args, {**kwargs, _KEY: call, "return_dict": True}


def _describe_tokens(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    given, call = dict(zip(_LEADING_ARGUMENTS, args, strict=False)) | kwargs, kwargs.get(_KEY) or Call()
    call.token_ids, call.positions = given.get("input_ids"), given.get("position_ids")
    source = given.get("inputs_embeds") if call.token_ids is None else call.token_ids
    if source is None:
        return None
    call.shape, length = tuple(source.shape[:2]), source.shape[1]
    mask, cache = given.get("attention_mask"), given.get("cache") or given.get("past_key_values")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        # The mask covers the cached tokens too.
        call.mask = mask[:, -length:] != 0
        if call.positions is None:
            call.positions = (mask != 0).cumsum(1)[:, -length:] - 1
    elif call.positions is None:
        call.positions = torch.arange(length, device=source.device) + (cache.get_seq_length() if cache else 0)
    return args, {**kwargs, _KEY: call}


def _hand_over(gate: SwappedGate | None, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if gate is not None:
        gate.call = kwargs.get(_KEY)
    return args, {name: value for name, value in kwargs.items() if name != _KEY}


def _close_call(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    call = kwargs[_KEY]
    losses, call.losses = call.losses, None
    # In eval mode the loss stays a plain cross-entropy, and predictions hold nothing new.
    if model.training:
        last, output = output[0], MoeCausalLMOutputWithPast(**output)
        total = sum((loss.to(last.device) for loss in losses), last.new_zeros((), dtype=torch.float32))
        if call.detached and last.requires_grad:
            total = _NoteGradient.apply(total, last, call)
        if output.loss is not None:
            output.loss = output.loss + total * _share_of_step(kwargs, last.device)
        output["aux_loss"] = total
    return output.to_tuple() if call.as_tuple else output


def _share_of_step(kwargs: dict[str, Any], device: torch.device) -> Tensor | float:
    """Under gradient accumulation the Trainer sums losses that each cover a share of the step's labels."""
    labels, count = kwargs.get("labels"), kwargs.get("num_items_in_batch")
    if labels is None or count is None:
        return 1.0
    return (labels[..., 1:] != _IGNORED_LABEL).sum().to(device) / torch.as_tensor(count, device=device)


class _NoteGradient(torch.autograd.Function):
    """Tell the recomputed layers how much their losses count. Taking `last` puts this before them."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, last: Tensor, call: Call) -> Tensor:
        ctx.call = call
        return total.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call.loss_gradient = gradient
        return gradient, None, None
