"""The layer under PyTorch's debugging, checkpointing and export tools."""

import socket
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import quadroute as qr
from quadroute.layer.experts import Experts
from quadroute.routers.presets import ROUTERS

pytestmark = pytest.mark.filterwarnings("ignore:.*(spare seats|Anomaly)")


def layer(name, **options):
    return qr.MoE(ROUTERS[name](16, 8, top_k=2, token_counts=None, seed=0), 24, **options)


def batch(*shape):
    return torch.randn(*shape, 16), torch.randint(50, shape)


@pytest.fixture
def nan_in_fresh_memory():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dispatch", ["packed", "fixed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_padding_raises_no_alarm_in_anomaly_mode(nan_in_fresh_memory, dispatch, dtype):
    moe, (x, ids) = layer("switch", dispatch=dispatch).to(dtype), batch(4, 30)
    x = x.to(dtype).requires_grad_()
    with torch.autograd.detect_anomaly():
        moe(x, ids, mask=ids > 15)[0].sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("kept", ["aten.mm", "quadroute.multiply_packed"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_selective_checkpointing_gives_the_same_gradients(kept, dtype):
    moe, (x, ids) = layer("hash").to(dtype), batch(8, 40)
    x, (library, name) = x.to(dtype).requires_grad_(), kept.split(".")
    operators = [getattr(getattr(torch.ops, library), name).default]
    policy = partial(create_selective_checkpoint_contexts, operators)
    outputs = moe(x, ids // 45)[0], checkpoint(moe, x, ids // 45, use_reentrant=False, context_fn=policy)[0]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, *moe.parameters()]) for y in outputs))


@pytest.mark.parametrize("name", ROUTERS)
def test_an_export_takes_any_batch_and_length(name):
    class Output(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.moe = layer(name, shared_experts=1)

        def forward(self, x, ids):
            return self.moe(x, ids, torch.arange(ids.shape[1]))[0]

    model, free = Output().eval(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    with torch.no_grad():
        exported = torch.export.export(model, batch(4, 9), dynamic_shapes=(free, free)).module()
        for inputs in (batch(2, 3), batch(7, 300)):
            torch.testing.assert_close(exported(*inputs), model(*inputs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@torch.no_grad()
def test_one_batchs_loads_are_not_fixed_in_a_trace_or_a_vmap():
    moe, x = layer("top-k").eval(), torch.randn(2, 80, 16)
    x[1] = x[1, 0].clone()

    def run(x):
        return moe(x)[0]

    torch.testing.assert_close(make_fx(run)(x[0])(x[1]), run(x[1]))
    torch.testing.assert_close(torch.vmap(run)(x), run(x))


@pytest.mark.parametrize("dispatch", ["packed", "fixed"])
def test_one_compiled_graph_serves_every_batch_size(dispatch):
    torch.compiler.reset()
    moe = layer("switch", dispatch=dispatch).bfloat16()
    compiled = torch.compile(moe.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, tokens in enumerate((40, 70)):
        x = batch(tokens)[0].bfloat16().requires_grad_()
        routing = moe.router(x.detach())
        picks = routing.experts, routing.weights.detach(), routing.capacity if dispatch == "fixed" else None
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = compiled(x, *picks), moe.experts(x, *picks)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, moe.experts.up]) for y in outputs))


@pytest.mark.parametrize("capacity", [None, 2048])
def test_outputs_and_gradients_own_ordinary_storage(capacity):
    experts, x = Experts(2, 256, 1), torch.randn(4096, 256, requires_grad=True)
    y = experts(x, torch.arange(4096)[:, None] % 2, torch.ones(4096, 1), capacity)
    y.sum().backward()
    for tensor in (y, x.grad, experts.up, experts.up.grad, experts.down.grad):
        assert tensor.untyped_storage().resizable() and tensor.untyped_storage().nbytes() == tensor.nbytes


@pytest.fixture
def mesh_of_one(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("error:.*view tensor")
@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("name", ["hash", "latin", "top-k"])
def test_the_output_of_a_sharded_layer_can_be_added_to_in_place(mesh_of_one, name, shared):
    whole, (x, ids) = layer(name, shared_experts=shared), batch(2, 30)
    sharded = fully_shard(deepcopy(whole), mesh=mesh_of_one, reshard_after_forward=True)
    for moe in (whole, sharded):
        y, _ = moe(x.requires_grad_(), ids)
        y += x
        y.square().sum().backward()
    torch.testing.assert_close(sharded.experts.up.grad.full_tensor(), whole.experts.up.grad)
