"""What a transformers model needs in order to be split. Nothing here imports transformers."""

from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from quadroute._compat import mark_as_sharded


def why_not_split(experts: Any) -> str | None:
    """What keeps a transformers block's `experts` from being split, if anything does."""
    if hasattr(experts, "base_layer"):
        return "have a PEFT adapter, which cannot be split; merge it, or adapt other modules only"
    # transformers sets this on the modules that take hidden states, picks and weights.
    if not hasattr(experts, "is_transposed"):
        return f"are a {type(experts).__name__}, which lacks transformers' common interface for experts"
    own = dict(experts.named_parameters(recurse=False))
    for name, tensor in [*experts.named_parameters(), *experts.named_buffers()]:
        is_unquantised = tensor.is_floating_point() and tensor.itemsize > 1
        if name not in own or not is_unquantised or tensor.shape[:1] != (experts.num_experts,):
            return f"hold {name}, which is not an unquantised weight with one entry for each expert"
    return None


def make_saveable(model: nn.Module) -> None:
    """Make `save_pretrained` gather the experts, and make the Trainer call it on every rank."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        is_pretrained_model = hasattr(type(module), "base_model_prefix")
        if is_pretrained_model and any(isinstance(each, DTensor) for each in module.parameters()):
            module.save_pretrained = partial(_save_whole, module)
            mark_as_sharded(module)


def _save_whole(model: Any, *args: Any, state_dict: dict[str, Tensor] | None = None, **options: Any) -> None:
    """Every rank must call this, unless `state_dict` is already whole. The first one writes."""
    state = model.state_dict(keep_vars=True) if state_dict is None else state_dict
    is_sharded = any(isinstance(tensor, DTensor) for tensor in state.values())
    gathered = {}
    # By id, so that tied weights stay one tensor.
    for key, tensor in {id(tensor): tensor.detach() for tensor in state.values()}.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if dist.get_rank() == 0:
            gathered[key] = whole.cpu()
    if dist.get_rank() == 0:
        state = {name: gathered[id(tensor)] for name, tensor in state.items()}
        type(model).save_pretrained(model, *args, state_dict=state, **options)
    if is_sharded:
        dist.barrier()
