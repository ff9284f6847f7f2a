"""Carry token ids in to a transformers model's swapped routers, and their losses out.

Stock routers see hidden states alone. A `Call` travels as a keyword argument, from the model through each
decoder layer to its attention, which hands it to the layer's gate. Gradient checkpointing keeps a layer's
arguments, so each recomputation sees its own call, however many forward passes came since.
"""

from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from quadroute.pretrained.training.gate import Call, SwappedGate
from quadroute.pretrained.training.padding import read_mask

_CALL, _LAYERS = "quadroute_call", "quadroute_layers"
_LEADING_ARGUMENTS = ("input_ids", "attention_mask", "position_ids", "cache")
_IGNORED_LABEL = -100


def connect(model: Any) -> None:
    """Make each call of `model` reach its gates."""
    # Both are needed: some wrappers call `forward` and skip the hooks, and TRL replaces `forward`.
    model.__class__ = _swapped_class(model.__class__)
    model.register_forward_pre_hook(_open_call, with_kwargs=True)
    model.register_forward_hook(_close_call, with_kwargs=True)
    model.base_model.register_forward_pre_hook(_describe_tokens, with_kwargs=True)
    for index, layer in enumerate(model.base_model.layers):
        layer.self_attn.register_forward_pre_hook(partial(_hand_over, index), with_kwargs=True)


@cache
def _swapped_class(stock: Any) -> type:
    class Swapped(stock):
        @wraps(stock.forward)
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            if _CALL in kwargs:
                return stock.forward(self, *args, **kwargs)
            args, kwargs = _open_call(self, args, kwargs)
            return _close_call(self, args, kwargs, stock.forward(self, *args, **kwargs))

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "peft_config":  # PEFT's last step in adding an adapter
                from quadroute.pretrained.training.adapters import add_routers_to_adapters

                add_routers_to_adapters(self, value)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _empty_model, (stock,), self.__getstate__()

    # transformers looks a model's rules up by these names, and saves the first as its architecture.
    Swapped.__name__ = Swapped.__qualname__ = stock.__name__
    Swapped.__module__ = stock.__module__
    return Swapped


def _empty_model(stock: type) -> Any:
    return object.__new__(_swapped_class(stock))


def _open_call(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def setting(name: str) -> bool:
        return getattr(model.config, name) if kwargs.get(name) is None else kwargs[name]

    # Trainers ask for the routers' logits in order to get `aux_loss`.
    call = Call(as_tuple=not setting("return_dict"), wants_aux_loss=setting("output_router_logits"))
    call.losses = []
    return args, {**kwargs, _CALL: call, "return_dict": True, "output_router_logits": False}


def _describe_tokens(backbone: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("output_router_logits"):
        raise ValueError("swapped routers record no logits; call the language model, and read its aux_loss")
    given, call = dict(zip(_LEADING_ARGUMENTS, args, strict=False)) | kwargs, kwargs.get(_CALL) or Call()
    call.token_ids = given.get("input_ids")
    inputs = given.get("inputs_embeds") if call.token_ids is None else call.token_ids
    if inputs is None:
        return None
    past = given.get("cache") or given.get("past_key_values")
    call.shape = tuple(inputs.shape[:2])
    call.mask, positions = read_mask(
        given.get("attention_mask"), inputs, past.get_seq_length() if past else 0
    )
    call.positions = positions if given.get("position_ids") is None else given["position_ids"]
    return args, {**kwargs, _CALL: call, _LAYERS: backbone.layers}


def _hand_over(index: int, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Gates are looked up on each call, since PEFT puts copies of them, or of the attention, in place."""
    kwargs = dict(kwargs)
    call, layers = kwargs.pop(_CALL, None), kwargs.pop(_LAYERS, None)
    for module in () if layers is None else layers[index].modules():
        if isinstance(module, SwappedGate):
            module.call = call
    return args, kwargs


def _close_call(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    call = kwargs[_CALL]
    losses, call.losses = call.losses, None
    if model.training or call.wants_aux_loss:
        last = output[0]
        total = sum((loss.to(last.device) for loss in losses), last.new_zeros((), dtype=torch.float32))
        if call.detached and last.requires_grad:
            total = _NoteGradient.apply(total, last, call)
        if not hasattr(output, "aux_loss"):
            output = MoeCausalLMOutputWithPast(**output)
        # In eval mode the loss stays a plain cross-entropy.
        if model.training and output.loss is not None:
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
