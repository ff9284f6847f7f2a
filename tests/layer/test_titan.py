import os
import socket
import subprocess
import sys
from copy import deepcopy
from importlib.util import find_spec

import pytest
import torch
from torch.testing import assert_close

import quadroute as qr
from quadroute.routers.presets import ROUTERS

if not find_spec("torchtitan"):
    pytest.skip("needs torchtitan", allow_module_level=True)

import torch_remat as remat

from tests.layer import titan_ranks
from tests.layer.titan_ranks import DIM, EXPERTS, TOKENS, TOP_K, filled, swap_router, titan_moe

pytestmark = pytest.mark.filterwarnings("ignore:.*spare seats")


def test_the_stock_rule_gives_the_stock_output():
    stock, x = filled(titan_moe()), torch.randn(TOKENS, DIM)
    swapped, router = deepcopy(stock), qr.TopKRouter(DIM, EXPERTS, TOP_K)
    router.weight.data = stock.router.gate.weight.detach()
    swap_router(swapped, router)
    assert_close(swapped(x), stock(x), rtol=1e-3, atol=1e-3)
    assert swapped.load_balance_coeff is None


@pytest.mark.parametrize("name", ROUTERS)
def test_each_real_token_gets_its_routed_experts_and_padding_none(name):
    router = ROUTERS[name](DIM, EXPERTS, top_k=TOP_K, seed=0)
    moe = filled(titan_moe(), router)
    x, ids, padding = torch.randn(TOKENS, DIM) + 2, torch.randint(9, (TOKENS,)), torch.arange(TOKENS) >= 80
    with torch.random.fork_rng([]):  # Both calls draw the same noise.
        y = moe(x, padding_mask_T=padding, token_ids=ids)
    routing = router(x[:80], ids[:80])
    alone = [
        moe.routed_experts(
            x[:80], torch.ones(80, 3) / 3, torch.full((80, 3), expert), 3 * load.expand(80, -1)
        )
        for expert, load in enumerate(torch.eye(EXPERTS, dtype=torch.int64))
    ]
    assert_close(
        y[:80], 2 * torch.einsum("te,etd->td", routing.dense(), torch.stack(alone)), rtol=0.02, atol=0.02
    )
    assert not y[80:].any()
    y.square().sum().backward()
    assert torch.equal(router.take_counts()[0].long(), routing.load)
    assert all(parameter.grad.isfinite().all() for parameter in moe.parameters())


def test_the_auxiliary_loss_counts_by_the_share_of_the_steps_tokens():
    router = qr.TopKRouter(DIM, EXPERTS, TOP_K, rate=1.0)
    moe, x = filled(titan_moe(), router), torch.randn(TOKENS, DIM) + 1
    (0 * moe(x, aux_loss_denominator=torch.tensor(4 * TOKENS))).sum().backward()
    assert_close(router.weight.grad, *torch.autograd.grad(router(x).loss / 4, router.weight))
    assert router.weight.grad.abs().max() > 1e-3


def test_a_router_of_another_size_is_refused():
    with pytest.raises(ValueError, match="uses 3 of 8"):
        swap_router(titan_moe(), qr.TopKRouter(DIM, EXPERTS, 2))


def test_two_ranks_under_torchtitans_fsdp_train_as_one_process(tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, titan_ranks.__file__, tmp_path], env=os.environ | settings, check=True)


@pytest.mark.parametrize("name", ["latin", "noisy"])
def test_torchtitans_recomputation_keeps_the_routes_and_counts_them_once(name):
    """It does not restore the random state, so a router that ran again would draw other noise."""
    router = (
        qr.LatinRouter(DIM, EXPERTS, TOP_K)
        if name == "latin"
        else qr.TopKRouter(DIM, EXPERTS, TOP_K, noise=3)
    )
    moe, ids = filled(titan_moe(), router), torch.randint(9, (TOKENS,))
    x, outcomes = torch.randn(TOKENS, DIM, requires_grad=True), []

    moe.configure_remat_regions([])

    def block(x):
        return moe(2 * x, token_ids=ids, padding_mask_T=ids == 0)

    for forward in (block, remat.checkpoint()(block)):
        torch.manual_seed(1)
        moe.zero_grad()
        forward(x).square().sum().backward()
        outcomes.append([x.grad, router.take_counts(), *(parameter.grad for parameter in moe.parameters())])
        x.grad = None
    assert_close(*outcomes)
