"""Find a model's experts, check that the ranks can share them, and put split ones in their place."""

import math
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from quadroute._compat import hide_from_ddp
from quadroute.layer.moe import MoE
from quadroute.layer.parallel import transformers_models
from quadroute.layer.parallel.experts import Options, SplitExperts
from quadroute.layer.parallel.seated import SeatedExperts
from quadroute.placement import check_sizes
from quadroute.placement.inputs import divisors
from quadroute.runtime.errors import InputError, check_count


def split_experts(
    model: nn.Module,
    *,
    max_tokens: int | None = None,
    mesh: DeviceMesh | None = None,
    redundant: int = 0,
    capacity_factor: float | None = None,
) -> set[nn.Parameter]:
    """Share out the experts of `model` among the ranks of `mesh` (by default, all). No route changes.

    `model` holds `MoE` layers, or is a transformers MoE. `max_tokens` is the most tokens, padding included,
    in one rank's training batch. `redundant` is the number of copies of busy experts in each layer, over all
    ranks. With `capacity_factor`, a rank holds at most `capacity_factor * max_tokens * top_k` rows at once.
    Returns the experts' parameters, for `fully_shard`'s `ignored_params`.
    """
    blocks = _blocks_with_experts(model)
    mesh = _whole_world(next(blocks[0].experts.parameters())) if mesh is None else mesh
    options = Options(max_tokens, redundant, capacity_factor)
    _check_plan([block.experts.num_experts for block in blocks], options, mesh)
    for block in blocks:
        if isinstance(block, MoE):
            block.experts, block.dispatch = SeatedExperts(block, mesh, options), "fixed"  # type: ignore[assignment]
        else:
            block.experts = SplitExperts(block.experts, mesh, options)
    split = {parameter for block in blocks for parameter in block.experts.parameters()}
    # DDP would otherwise average different experts together.
    hide_from_ddp(model, [name for name, parameter in model.named_parameters() if parameter in split])
    transformers_models.make_saveable(model)
    return split


def _blocks_with_experts(model: nn.Module) -> list[Any]:
    blocks = {
        path: module
        for path, module in model.named_modules()
        if isinstance(dict(module.named_children()).get("experts"), nn.Module)
    }
    if not blocks:
        raise InputError(f"this {type(model).__name__} holds no quadroute.MoE and no transformers experts")
    for path, block in blocks.items():
        if reason := _why_not_split(block):
            raise InputError(f"the experts of {path or type(block).__name__} {reason}")
    return list(blocks.values())


def _why_not_split(block: Any) -> str | None:
    if isinstance(block.experts, SplitExperts):
        return "are already split"
    if any(isinstance(each, DTensor) for each in block.experts.parameters()):
        return "are already sharded; call split_experts before fully_shard"
    return None if isinstance(block, MoE) else transformers_models.why_not_split(block.experts)


def _whole_world(example: Tensor) -> DeviceMesh:
    if not dist.is_initialized():
        raise InputError(
            "split_experts needs a process group; call torch.distributed.init_process_group first"
        )
    if example.is_meta:
        raise InputError("pass mesh= to split a model that is on the meta device")
    return init_device_mesh(example.device.type, (dist.get_world_size(),))


def _check_plan(counts: list[int], options: Options, mesh: DeviceMesh) -> None:
    """Every rank sees every rank's plan, so that all of them raise or none does."""
    if mesh.ndim != 1:
        raise InputError(f'mesh must have one dimension, such as mesh["ep"]; got {mesh.ndim}')
    plans: list[Any] = [None] * mesh.size()
    dist.all_gather_object(plans, (counts, options), group=mesh.get_group())
    if options.capacity_factor is not None and not 1 <= options.capacity_factor < math.inf:
        raise InputError(f"capacity_factor must be finite and at least 1, got {options.capacity_factor}")
    if any(plan != plans[0] for plan in plans):
        raise InputError(f"all ranks must have the same experts in each layer and options, got {plans}")
    check_count("redundant", options.redundant, 0)
    if options.max_tokens is not None:
        check_count("max_tokens", options.max_tokens, 1)
    elif options.capacity_factor is not None:
        raise InputError("capacity_factor is a multiple of an even share of max_tokens; pass max_tokens too")
    for count in counts:
        if count % mesh.size():
            fitting = divisors(count)
            raise InputError(f"{count} experts do not divide among {mesh.size()} ranks, but among {fitting}")
        if options.redundant % mesh.size():
            fewer = options.redundant - options.redundant % mesh.size()
            raise InputError(
                f"redundant={options.redundant} copies do not divide among {mesh.size()} ranks; "
                f"try {fewer} or {fewer + mesh.size()}"
            )
        check_sizes(count, ranks=mesh.size(), redundant=options.redundant)
