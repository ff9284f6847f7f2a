"""torchtitan's MoE for the tests. Run as a script, it trains under torchtitan's FSDP on two ranks."""

import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import spmd_types as spmd
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.multiprocessing import start_processes
from torch.testing import assert_close

import quadroute as qr
from quadroute.routers.presets import ROUTERS

# This other MoE back end is imported with the one under test, and needs a nightly PyTorch.
sys.modules["torchtitan.models.common.dist_moe"] = MagicMock()

from torchtitan.distributed import fsdp, parallelism_context  # noqa: E402
from torchtitan.models.base.module import Module, ModuleDict  # noqa: E402
from torchtitan.models.common import config_utils  # noqa: E402
from torchtitan.models.common.activation import Softmax  # noqa: E402

from quadroute.layer.titan import swap_router  # noqa: E402

DIM, EXPERTS, TOP_K, TOKENS = 16, 8, 3, 96


def titan_moe():
    """On the meta device, as torchtitan builds its models."""
    normal = lambda tensor: torch.nn.init.normal_(tensor, std=0.2)  # noqa: E731
    sizes = {"dim": DIM, "num_experts": EXPERTS, "top_k": TOP_K}
    router = config_utils.make_router_config(
        **sizes,
        gate_param_init={"weight": normal},
        score_func=Softmax.Config(),
        route_norm=True,
        route_scale=2.0,
    )
    inits = dict.fromkeys(("w1_EFD", "w2_EDF", "w3_EFD"), normal)
    experts = config_utils.make_routed_experts_config(
        **sizes, hidden_dim=32, param_init=inits, enable_ep=False
    )
    config = config_utils.make_moe_config(
        num_experts=EXPERTS, router=router, routed_experts=experts, load_balance_coeff=0.001, enable_sp=False
    )
    with torch.device("meta"):
        return config.build()


def filled(moe, router=None):
    if router is not None:
        swap_router(moe, router)
    moe.to_empty(device="cpu").init_states()
    return moe


class Block(Module):
    def __init__(self, name):
        super().__init__()
        self.feed_forward = titan_moe()
        swap_router(self.feed_forward, ROUTERS[name](DIM, EXPERTS, top_k=TOP_K, seed=0))

    def forward(self, x, ids):
        return x + self.feed_forward(x, token_ids=ids, aux_loss_denominator=torch.tensor(2 * TOKENS))


class Decoder(Module):
    """As much of one as `apply_fsdp_to_decoder` reads."""

    enable_weight_tying, tok_embeddings, norm, lm_head = False, None, None, None

    def __init__(self, name):
        super().__init__()
        self.layers = ModuleDict({"0": Block(name)})

    def forward(self, x, ids):
        return self.layers["0"](x, ids).square().sum() / TOKENS


def sharded(name, context):
    """Built in the order of torchtitan's trainer."""
    model = Decoder(name)
    # torchtitan's own has an option, unused here, that only a later PyTorch takes.
    fsdp.mixed_precision_policy = lambda module, **options: MixedPrecisionPolicy(**options)
    with context.activate_spmd():
        model._parallelize(context)
        assert all(map(spmd.has_local_type, model.parameters()))
        mesh, dims = fsdp.resolve_fsdp_mesh(context)
        if torch.__version__ < "2.14":  # Its FSDP cannot yet read those marks, even on a stock model.
            mesh, dims = context.get_mesh("dp_shard"), None
        fsdp.apply_fsdp_to_decoder(model, mesh, torch.float32, torch.float32, False, dp_mesh_dims=dims)
    model.layers["0"].set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
    with torch.no_grad():
        return filled(model)


def trains_as_one_process(name, context, alone):
    model, whole = sharded(name, context), filled(Decoder(name))
    whole.load_state_dict(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)))
    random = torch.Generator().manual_seed(1)
    x, ids = torch.randn(2, TOKENS, DIM, generator=random), torch.randint(9, (2, TOKENS), generator=random)
    with context.activate_spmd():
        model(x[dist.get_rank()], ids[dist.get_rank()]).backward()
    (whole(x[0], ids[0]) + whole(x[1], ids[1])).backward()
    for found, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert expected.grad.any()
        assert_close(found.grad.full_tensor(), expected.grad)
    qr.update_balance(model)
    qr.update_balance(whole, group=alone)
    assert_close(dict(model.named_buffers()), dict(whole.named_buffers()))
    with pytest.raises(ValueError, match="before torchtitan parallelizes"):
        swap_router(model.layers["0"].feed_forward, qr.TopKRouter(DIM, EXPERTS, TOP_K))


def run(rank, folder):
    warnings.filterwarnings("ignore", ".*spare seats")
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), timedelta(minutes=5), 2, rank)
    degrees = dict.fromkeys(("dp_replicate", "cp", "tp", "pp", "ep"), 1)
    parallelism_context.device_type = "cpu"  # With no accelerator, torchtitan still assumes CUDA.
    context = parallelism_context.ParallelismContext(
        **degrees, dp_shard=2, world_size=2, enable_sequence_parallel=False
    )
    context.build_mesh()
    alone, _ = dist.new_subgroups(1)
    for name in ("latin", "top-k"):
        trains_as_one_process(name, context, alone)
    dist.destroy_process_group()


if __name__ == "__main__":
    start_processes(run, (sys.argv[1],), 2, start_method="fork")
