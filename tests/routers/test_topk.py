import math

import pytest
import torch
from torch.testing import assert_close

import quadroute as qr


def router_of_logits(experts, top_k=1, **options):
    """A router whose logits are its input."""
    router = qr.TopKRouter(experts, experts, top_k, **options)
    router.weight.data = torch.eye(experts)
    return router


def train_step(router, x, **given):
    routing = router(x, **given)
    routing.weights.sum().backward()
    qr.update_balance(router)
    return routing


def max_violation(routing):
    return routing.load.max() / routing.load.float().mean() - 1


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_picks_by_biased_score_and_weighs_by_plain_score(score, top_k, device):
    router = router_of_logits(6, top_k, score=score, balance="loss-free").to(device)
    router.bias.normal_(std=0.2)
    x = torch.randn(40, 6, device=device)
    routing = router(x)
    for logits, experts, weights in zip(x, routing.experts, routing.weights, strict=True):
        scores = logits.softmax(0) if score == "softmax" else logits.sigmoid()
        best = sorted(range(6), key=lambda expert: -(scores + router.bias)[expert])[:top_k]
        assert experts.tolist() == best
        assert_close(weights, scores[best] / (scores[best].sum() if top_k > 1 else 1))


@pytest.mark.parametrize("top_k", [1, 2])
def test_losses_are_those_of_switch_and_st_moe(top_k):
    x = torch.randn(50, 4) + torch.tensor([1.0, 0, 0, 0])
    picked = x.topk(top_k).indices
    balance = 4 * sum((picked == e).float().mean() * x.softmax(1)[:, e].mean() for e in range(4))
    z_loss = x.exp().sum(1).log().square().mean()
    assert_close(router_of_logits(4, top_k, rate=0.02, z_loss=0.001)(x).loss, 0.02 * balance + 0.001 * z_loss)


@pytest.mark.parametrize(("top_k", "factor"), [(1, 1.25), (2, 1.0), (3, 0.5)])
def test_picks_past_the_capacity_are_dropped_latest_first(top_k, factor, device):
    x = torch.randn(3, 17, 5) + torch.tensor([2.0, 0, 0, 0, 0])
    router = router_of_logits(5, top_k, capacity_factor=factor).to(device)
    capacity, expected = math.ceil(factor * 51 * top_k / 5), x.topk(top_k).indices
    load = [0] * 5
    for place in range(17):
        for row in range(3):
            for slot, expert in enumerate(expected[row, place].tolist()):
                load[expert] += 1
                expected[row, place, slot] = expert if load[expert] <= capacity else -1
    routing = router(x.to(device))
    assert routing.capacity == capacity and torch.equal(routing.experts.cpu(), expected)
    assert 0 < routing.dropped.item() == pytest.approx((expected < 0).float().mean().item())
    assert (router.eval()(x.to(device)).experts >= 0).all()


def test_noise_is_uniform_and_off_in_eval():
    router, x = router_of_logits(2, noise=0.5), torch.zeros(64, 256, 2)
    gaps = router(x).probabilities.log().diff()
    assert gaps.abs().max() <= 1 and gaps.var().item() == pytest.approx(2 / 12, rel=0.05)
    assert (router.eval()(x).weights == 0.5).all()


def test_noise_differs_by_batch_by_layer_and_by_process(monkeypatch):
    (router, other), x = (router_of_logits(2, noise=0.5) for _ in range(2)), torch.zeros(64, 256, 2)
    torch.manual_seed(0)
    first, next_batch, next_layer = router(x), router(x), other(x)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    torch.manual_seed(0)
    for routing in (next_batch, next_layer, router(x)):
        assert (first.experts == routing.experts).float().mean().item() == pytest.approx(0.5, abs=0.02)


def test_loss_free_bias_takes_a_fixed_step_against_the_load():
    router = router_of_logits(4, balance="loss-free")
    train_step(router, torch.eye(4)[[0, 0, 0, 0, 0, 1, 1, 2]])
    assert_close(router.bias, torch.tensor([-1.25, -0.25, 0.75, 0.75]) / 1000)


@pytest.mark.parametrize("top_k", [1, 4])
@pytest.mark.parametrize(("balance", "steps"), [("loss-free", 400), ("quantile", 20)])
def test_a_bias_evens_a_skewed_batch(balance, steps, top_k):
    router = router_of_logits(16, top_k, score="sigmoid", balance=balance)
    x = torch.randn(1024, 16) + torch.linspace(-1, 1, 16)
    violations = [max_violation(train_step(router, x)) for _ in range(steps)]
    assert violations[0] > 1 and violations[-1] < 0.1


@pytest.mark.parametrize("factor", [0.5, 1.1])
@pytest.mark.parametrize("balance", ["loss-free", "quantile"])
def test_dropping_picks_does_not_change_the_bias(balance, factor):
    x = torch.randn(512, 16) + torch.linspace(-2, 2, 16)
    free, capped = (router_of_logits(16, 4, balance=balance, capacity_factor=each) for each in (None, factor))
    for _ in range(5):
        train_step(free, x), train_step(capped, x)
    assert free.bias.any() and torch.equal(capped.bias, free.bias)


def test_a_micro_batch_of_padding_does_not_change_the_quantile_bias():
    x, (plain, padded) = torch.randn(64, 4), (router_of_logits(4, balance="quantile") for _ in range(2))
    padded(x, mask=torch.zeros(64, dtype=torch.bool)).weights.sum().backward()
    train_step(plain, x), train_step(padded, x)
    assert plain.bias.any() and torch.equal(padded.bias, plain.bias)


def test_an_overflowed_batch_leaves_the_quantile_bias_alone():
    router = router_of_logits(4, balance="quantile")
    train_step(router, torch.randn(32, 4))
    before = router.bias.clone()
    train_step(router, torch.full((32, 4), torch.nan))
    assert before.any() and torch.equal(router.bias, before)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_tiny_score_with_a_large_bias_keeps_its_weight(score):
    router = router_of_logits(2, score=score, balance="loss-free")
    router.bias[0] = 12
    routing = router(torch.tensor([[math.log(1e-8), 0]]))
    assert routing.experts.item() == 0 and routing.weights.item() == pytest.approx(1e-8, rel=1e-4, abs=0)


def test_scores_that_underflow_still_give_weights_that_sum_to_one():
    routing = router_of_logits(4, 2, score="sigmoid")(torch.tensor([[-500.0, -200, -201, -900]]))
    assert routing.experts.tolist() == [[1, 2]]
    assert_close(routing.weights, torch.tensor([[1.0, 0]]).softmax(1))


@pytest.mark.parametrize("balance", ["aux-loss", "loss-free", "quantile", "none"])
def test_every_option_together_passes_the_contract(balance):
    options = {"z_loss": 0.001, "noise": 0.1, "capacity_factor": 1.0}
    assert qr.testing.check_router(qr.TopKRouter(8, 5, 2, balance=balance, **options))


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 9},
        {"score": "relu"},
        {"balance": "aux"},
        {"rate": -1},
        {"noise": math.nan},
        {"capacity_factor": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        qr.TopKRouter(4, 8, **options)
