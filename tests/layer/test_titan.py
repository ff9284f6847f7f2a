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
    y, routing = moe(x, padding_mask_T=padding, token_ids=ids), router(x[:80], ids[:80])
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
