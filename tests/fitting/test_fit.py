from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import quadroute as qr
from quadroute.fitting import load_fitted
from quadroute.fitting.probe import Probe
from quadroute.fitting.routers import ColumnRouter, GroupRouter
from quadroute.routers.presets import ROUTERS
from quadroute.testing import check_router

EXPERTS, DIM = 4, 8
METHODS = ["columns", "groups"]


def squared_error(model, batch):
    x, target, *mask = batch
    errors = (model(x, mask=mask[0] if mask else None)[0] - target).square().sum(-1)
    return errors.where(mask[0], 0) if mask else errors


def planted(device="cpu", shift=1, count=6):
    """A layer, and batches whose targets are the output of the expert `shift` after the one chosen."""
    moe = qr.MoE(qr.TopKRouter(DIM, EXPERTS, top_k=1), hidden=16).to(device).eval()
    batches = []
    with torch.no_grad():
        next(moe.router.parameters()).normal_(std=3)
        for parameter in moe.experts.parameters():
            parameter.normal_(std=0.25)
        for x in torch.randn(count, 256, DIM, device=device):
            routing = moe(x)[1]
            batches.append((x, moe.experts(x, (routing.experts + shift) % EXPERTS, routing.weights)))
    return moe, batches


def chosen(moe, batches):
    return moe(batches[0][0])[1].experts


@pytest.mark.parametrize("method", METHODS)
def test_a_fit_finds_the_planted_experts(method, device):
    moe, batches = planted(device)
    wanted, weights = (chosen(moe, batches) + 1) % EXPERTS, deepcopy(list(moe.parameters()))
    fit = qr.fit_router(moe, batches, squared_error, method=method, ridge=0.01)
    assert fit.kept
    assert fit.loss_after < 0.1 * fit.loss_before
    assert (chosen(moe, batches) == wanted).float().mean() > 0.95
    assert fit.matvecs > 0
    assert fit.residual <= 1e-10
    torch.testing.assert_close(list(moe.parameters()), weights, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in moe.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_a_fit_that_raises_held_out_loss_is_rejected_and_reported(method):
    moe, batches = planted()
    router = moe.router
    held_out = [(x, moe(x)[0].detach()) for x, _ in batches]
    limit = {"max_active": 2} if method == "groups" else {}
    fit = qr.fit_router(moe, batches, squared_error, held_out=held_out, method=method, ridge=0.01, **limit)
    assert moe.router is router
    assert not fit.kept
    assert fit.layers[0].loss_after > fit.layers[0].loss_before == fit.loss_after


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("name", ["latin", "loss-free", "hash"])
def test_the_identity_mixing_routes_as_the_base_does_whatever_its_bias(name, top_k):
    base = ROUTERS[name](DIM, EXPERTS, top_k=top_k, token_counts=None, seed=0).eval()
    for _ in range(300):
        base.balance(*torch.arange(1.0, EXPERTS + 1).double().expand(2, -1))
    x, ids = torch.randn(500, DIM), torch.randint(100, (500,))
    fitted = ColumnRouter(base, torch.eye(EXPERTS))
    torch.testing.assert_close(fitted(x, token_ids=ids).dense(), base(x, token_ids=ids).dense())


def test_a_gain_within_the_noise_moves_nothing():
    moe, batches = planted()
    noise = torch.tensor([1000.0, -1000.0]).repeat(128)

    def noisy(model, batch):
        return squared_error(model, batch) + noise * isinstance(model.router, ColumnRouter)

    layer = qr.fit_router(moe, batches, noisy).layers[0]
    assert not layer.moved and not layer.kept


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("count", [2, 6])
def test_a_router_that_is_already_best_is_offered_no_change(method, count):
    moe, batches = planted(shift=0, count=count)
    batches = [(x, target + 0.1 * torch.randn_like(target)) for x, target in batches]
    layer = qr.fit_router(moe, batches, squared_error, method=method).layers[0]
    assert not layer.moved and layer.loss_after == layer.loss_before
    torch.testing.assert_close(layer.router(batches[0][0]).dense(), moe.router(batches[0][0]).dense())


def test_a_layer_that_is_only_too_loud_keeps_its_experts():
    moe, batches = planted(shift=0)
    batches = [(x, 0.6 * target) for x, target in batches]
    before = moe(batches[0][0])[1]
    assert qr.fit_router(moe, batches, squared_error, method="groups").kept
    after = moe(batches[0][0])[1]
    assert torch.equal(after.experts, before.experts)
    torch.testing.assert_close(after.weights, 0.6 * before.weights, rtol=0.1, atol=0)


def test_columns_do_not_calm_a_layer_with_experts_that_know_nothing():
    moe, batches = planted(shift=0)
    with torch.no_grad():
        moe.experts.down[0] = 0
        batches = [(x, 0.4 * moe(x)[0]) for x, _ in batches]
    assert not qr.fit_router(moe, batches, squared_error, ridge=0.01).layers[0].moved


def test_each_column_lies_on_the_simplex():
    moe, batches = planted()
    mixing = qr.fit_router(moe, batches, squared_error).layers[0].router.mixing
    assert mixing.min() >= 0
    torch.testing.assert_close(mixing.sum(0), torch.ones(EXPERTS))


@pytest.mark.parametrize("max_active", [1, 2, 3])
def test_groups_keep_to_their_limit_and_within_each_tokens_gate(max_active):
    moe, batches = planted()
    gates = [moe(x)[1].weights.detach().expand(-1, EXPERTS) / EXPERTS for x, _ in batches]
    everyone = torch.arange(EXPERTS).expand(256, -1)
    batches = [
        (x, moe.experts(x, everyone, gate).detach()) for (x, _), gate in zip(batches, gates, strict=True)
    ]
    before = moe(batches[0][0])[1]
    qr.fit_router(moe, batches, squared_error, method="groups", max_active=max_active)
    after = moe(batches[0][0])[1]
    assert (after.experts >= 0).sum(1).max() == max_active
    assert (after.weights.sum(1) <= before.weights.sum(1) + 1e-6).all()


def test_scores_equal_the_losses_and_slopes_of_each_expert_run_alone():
    moe, batches = planted(count=1)
    (x, target), probe = batches[0], Probe(moe, moe, batches, squared_error)
    y, routing = moe(x)
    alone = torch.stack([moe.experts(x, torch.full((256, 1), e), routing.weights) for e in range(EXPERTS)], 1)
    losses = (alone - target[:, None]).square().sum(-1)
    slopes = (2 * (y - target)[:, None] * (nn.functional.pad(alone, (0, 0, 0, 1)) - y[:, None])).sum(-1)
    torch.testing.assert_close(probe.losses().by_expert.float(), losses, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(probe.slopes().by_expert.float(), slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_padding_changes_no_fit_and_stays_unrouted(method):
    moe, batches = planted()
    mask = torch.arange(300) < 256
    padded = [
        (*(nn.functional.pad(part, (0, 0, 0, 44), value=torch.nan) for part in batch), mask)
        for batch in batches
    ]
    plain = qr.fit_router(deepcopy(moe), batches, squared_error, method=method, ridge=0.01).layers[0]
    masked = qr.fit_router(moe, padded, squared_error, method=method, ridge=0.01).layers[0]
    torch.testing.assert_close(masked.b, plain.b, rtol=1e-4, atol=1e-6)
    assert (moe(padded[0][0], mask=mask)[1].experts[256:] == -1).all()


@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_model_survives_safetensors(method):
    moe, batches = planted()
    qr.fit_router(moe, batches, squared_error, method=method, ridge=0.01)
    fresh = qr.MoE(qr.TopKRouter(DIM, EXPERTS, top_k=1), hidden=16).eval()
    load_fitted(fresh, load(save(moe.state_dict())))
    assert torch.equal(fresh(batches[0][0])[0], moe(batches[0][0])[0])


@pytest.mark.parametrize("method", METHODS)
def test_a_fit_that_version_0_1_saved_gives_the_same_outputs(method):
    stored = load_file(Path(__file__).parent / "fits_of_0_1.safetensors")
    state = {name.partition("/")[2]: tensor for name, tensor in stored.items() if name.startswith(method)}
    x, y, (moe, _) = state.pop("x"), state.pop("y"), planted()
    load_fitted(moe, state)
    torch.testing.assert_close(moe.eval()(x)[0], y)


def test_a_fit_by_groups_survives_weight_averaging_and_bfloat16():
    moe = qr.MoE(qr.TopKRouter(DIM, 300, top_k=1), hidden=4).eval()
    wanted, x = torch.randperm(300), torch.randn(500, DIM)
    moe.router = GroupRouter(moe.router, wanted[:, None], torch.ones(300, 1))
    average = AveragedModel(moe, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(20):
        average.update_parameters(moe)
    load_fitted(moe, {name: tensor.bfloat16() for name, tensor in average.module.state_dict().items()})
    assert torch.equal(moe(x)[1].experts.long(), wanted[moe.router.base(x).experts])


def test_a_second_fit_replaces_the_first_and_starts_from_it():
    moe, batches = planted()
    base = moe.train().router
    first, second = (qr.fit_router(moe, batches, squared_error, ridge=0.01) for _ in range(2))
    assert moe.router.base is base
    assert second.matvecs < first.matvecs
    assert all(module.training for module in moe.modules())


@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_router_counts_its_own_load_and_lets_the_base_learn(method):
    base = qr.TopKRouter(DIM, EXPERTS, top_k=2)
    keys, mixtures = torch.arange(0, EXPERTS**2, 2), torch.eye(EXPERTS).repeat(2, 1)
    columns = ColumnRouter(base, torch.randn(EXPERTS, EXPERTS).softmax(0))
    router = columns if method == "columns" else GroupRouter.from_mixtures(base, keys, mixtures, 3)
    routing = router(torch.randn(3, 50, DIM))
    assert routing.experts.shape == routing.weights.shape == (3, 50, router.top_k)
    assert routing.load.tolist() == [(routing.experts == expert).sum() for expert in range(EXPERTS)]
    routing.weights.square().sum().backward()
    assert next(base.parameters()).grad.abs().sum() > 0


def crowding(method, base):
    """A fit that sends nearly every token to the first experts."""
    if method == "columns":
        return ColumnRouter(base, 0.1 * torch.eye(EXPERTS) + 0.5 ** torch.arange(EXPERTS))
    groups = EXPERTS**base.top_k
    mixtures = (torch.arange(EXPERTS) < base.top_k).expand(groups, -1) / base.top_k
    return GroupRouter.from_mixtures(base, torch.arange(groups), mixtures, base.top_k)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_latin_router_keeps_its_seats_in_training(method, top_k):
    router = crowding(method, qr.LatinRouter(DIM, EXPERTS, top_k, seed=0))
    x, ids, mask = torch.randn(4, 100, DIM), torch.randint(50, (4, 100)), torch.rand(4, 100) < 0.9
    routing, plain = (each(x, token_ids=ids, mask=mask) for each in (router, router.base))
    assert routing.load.max() <= routing.capacity == plain.capacity
    assert ((routing.dense() > 0).sum(1) == top_k * mask.flatten()).all()
    torch.testing.assert_close(routing.weights.sum(-1), plain.weights.sum(-1))
    assert router.eval()(x, token_ids=ids, mask=mask).load[0] == mask.sum()


@pytest.mark.filterwarnings("ignore:.*spare seats")
@pytest.mark.parametrize("name", ["latin", "top-k"])
@pytest.mark.parametrize("method", METHODS)
def test_a_fitted_router_keeps_the_contract_of_all_routers(method, name):
    # A group's weights are constants.
    skip = ("task_gradient",) if method == "groups" else ()
    assert check_router(lambda: crowding(method, ROUTERS[name](DIM, EXPERTS, top_k=2, seed=0)), skip=skip)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": nn.Linear(2, 2)}, "no quadroute MoE"),
        ({"method": "rows"}, "method must be"),
        ({"max_active": 2}, "method='groups'"),
        ({"method": "groups", "max_active": 9}, "max_active must be from 1 to 4"),
        ({"temperature": 0}, "temperature"),
        ({"batches": []}, "needs a batch"),
        ({"loss": lambda model, batch: squared_error(model, batch).mean()}, "one loss for each"),
        ({"loss": lambda model, batch: squared_error(model, batch) / 0}, "not finite"),
        ({"loss": lambda model, batch: batch[0][:, 0]}, "call each MoE once"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_model_alone(options, message):
    moe, batches = planted()
    router = moe.router
    with pytest.raises(ValueError, match=message):
        qr.fit_router(**{"model": moe, "batches": batches, "loss": squared_error, **options})
    assert moe.router is router
