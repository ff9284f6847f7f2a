import sys
from copy import deepcopy
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
from torch.testing import assert_close

import quadroute as qr
from quadroute.routers.presets import ROUTERS

if not find_spec("torchtitan"):
    pytest.skip("needs torchtitan", allow_module_level=True)
# This other MoE back end is imported with the one under test, and needs a nightly PyTorch.
sys.modules["torchtitan.models.common.dist_moe"] = MagicMock()

from torchtitan.models.common import config_utils  # noqa: E402
from torchtitan.models.common.activation import Softmax  # noqa: E402

from quadroute.layer.titan import swap_router  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*spare seats")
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
        moe.routed_experts(x[:80], torch.ones(80, 3) / 3, torch.full((80, 3), expert), 240 * load)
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
