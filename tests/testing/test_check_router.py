import itertools
import warnings
from dataclasses import replace
from functools import partial
from typing import ClassVar

import pytest
import torch

import quadroute as qr
from quadroute.routers.presets import ROUTERS
from quadroute.testing import CHECKS, RouterCheckError, check_router

COUNTS = 1000 // torch.arange(1, 65)


@pytest.mark.filterwarnings("ignore:.*host wait")
@pytest.mark.parametrize(("experts", "top_k"), [(8, 1), (6, 2)])
@pytest.mark.parametrize("name", ROUTERS)
def test_every_preset_passes(name, experts, top_k, device):
    passed = check_router(lambda: ROUTERS[name](16, experts, top_k=top_k, token_counts=COUNTS).to(device))
    assert passed == list(CHECKS)


class Sound(qr.LinearRouter):
    def __init__(self, dim=16, num_experts=8):
        super().__init__(dim, num_experts, top_k=2)
        self.reset_parameters()

    def scores(self, tokens):
        return self.logits(tokens.x).softmax(-1)

    def route(self, tokens):
        scores = self.scores(tokens)
        experts = (scores + self.bias).topk(self.top_k).indices
        return self.spoil(qr.Choice(experts, scores.gather(1, experts)), tokens)

    def spoil(self, choice, tokens):
        return choice

    def balance(self, load, signal):
        self.nudge_bias(load, 0.01)


def spoiled(**changes):
    class Spoiled(Sound):
        def spoil(self, choice, tokens):
            return replace(choice, **{name: change(choice, tokens) for name, change in changes.items()})

    return Spoiled


def rescored(change):
    class Rescored(Sound):
        def scores(self, tokens):
            return change(self, super().scores(tokens), tokens)

    return Rescored


class UpdatesInForward(Sound):
    def spoil(self, choice, tokens):
        self.bias[0] += 0.01
        return choice


class CountsInForward(Sound):
    seen = 0

    def spoil(self, choice, tokens):
        self.seen = self.seen + (choice.experts[..., None] == torch.arange(8)).sum((0, 1)).float()
        return choice

    def balance(self, load, signal):
        self.bias -= 1e-3 * self.seen
        self.seen = 0


class Decays(Sound):
    def balance(self, load, signal):
        super().balance(load, signal)
        self.bias *= 0.9


class PoolsLayers(Sound):
    pooled: ClassVar = torch.zeros(8)

    def spoil(self, choice, tokens):
        return replace(choice, loss=self.pooled.sum())

    def balance(self, load, signal):
        self.pooled.add_(load)


class HidesState(Sound):
    hidden = 0

    def scores(self, tokens):
        return super().scores(tokens) + self.hidden

    def balance(self, load, signal):
        self.hidden = self.hidden + 0.01 * (load.mean() - load).sign().float()


class NeverResets(Sound):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))


class HasSpareParameter(Sound):
    def __init__(self):
        super().__init__()
        self.spare = torch.nn.Linear(1, 1)


def own_noise(router, scores, tokens, seeds=itertools.count()):  # noqa: B008
    return scores + torch.rand(scores.shape, generator=torch.Generator().manual_seed(next(seeds)))


BROKEN = [
    ("contract", "twice", spoiled(experts=lambda choice, _: choice.experts[:, [0, 0]])),
    ("contract", "not finite", rescored(lambda router, _, tokens: router.logits(tokens.x * 9).exp())),
    ("contract", "load is not", spoiled(load=lambda *_: torch.ones(8, dtype=torch.int64))),
    ("capacity", "more tokens", spoiled(capacity=lambda *_: 2)),
    ("capacity", "clamped", spoiled(capacity=lambda _, tokens: 2 * len(tokens.x))),
    (
        "capacity",
        "shape alone",
        spoiled(capacity=lambda choice, _: choice.experts.flatten().bincount().max()),
    ),
    ("pure_forward", "changed the router", UpdatesInForward),
    ("padding", "the loss", spoiled(loss=lambda choice, _: choice.weights.mean())),
    ("padding", "signal", spoiled(signal=lambda _, tokens: torch.full((8,), len(tokens.x)))),
    ("padding", "route", rescored(lambda _, scores, tokens: scores * len(tokens.x))),
    ("empty_batch", "zero loss", spoiled(loss=lambda _, tokens: tokens.x.sum() / tokens.count)),
    ("empty_batch", "saw no token", Decays),
    ("checkpointing", "recomputed", rescored(own_noise)),
    ("checkpointing", "balance update", CountsInForward),
    ("validation", "validation tokens", CountsInForward),
    ("precision", "autocast", rescored(lambda router, _, tokens: (tokens.x @ router.weight.T).softmax(-1))),
    ("unbiased_weights", "bias", rescored(lambda router, scores, _: scores + router.bias)),
    ("task_gradient", "renormalise", spoiled(weights=lambda choice, _: choice.weights / choice.weights)),
    ("idle_experts", "DDP", HasSpareParameter),
    ("causality", "later token", rescored(lambda _, scores, tokens: scores / tokens.mean(scores))),
    ("decoding", "uses_positions", rescored(lambda _, scores, tokens: scores + tokens.positions[:, None])),
    (
        "no_host_wait",
        "bincount",
        spoiled(signal=lambda choice, _: choice.experts[:, 0].bincount(minlength=8)),
    ),
    ("no_host_wait", "boolean", spoiled(loss=lambda choice, _: choice.weights[choice.experts > 0].sum())),
    ("no_host_wait", "cpu makes", rescored(lambda _, scores, tokens: scores.cpu().to(tokens.x.device))),
    ("no_host_wait", "to makes", rescored(lambda _, scores, tokens: scores.to("cpu"))),
    ("no_host_wait", "to makes", rescored(lambda _, scores, tokens: scores.to(device=torch.device("cpu")))),
    ("no_host_wait", "numpy makes", rescored(lambda _, scores, tokens: scores + tokens.x.numpy().max())),
    (
        "no_host_wait",
        "where makes",
        spoiled(loss=lambda choice, _: torch.where(choice.experts)[0].sum() * 0.0),
    ),
    ("separate_layers", "share", PoolsLayers),
    ("saved_state", "buffer", HidesState),
    ("reset", "unset", NeverResets),
]


@pytest.mark.parametrize(("check", "reason", "router"), BROKEN)
def test_a_broken_router_is_caught(check, reason, router):
    with pytest.raises(RouterCheckError, match=reason) as caught:
        check_router(router, skip=tuple(set(CHECKS) - {check}))
    assert list(caught.value.failures) == [check]


def test_moving_a_tensor_to_the_inputs_device_is_no_wait():
    assert "no_host_wait" in check_router(rescored(lambda _, scores, tokens: scores.to(tokens.x.device)))


@pytest.mark.parametrize(
    ("router", "operator"),
    [
        (partial(qr.LatinRouter, 16, 8), "quadroute::seat,"),
        (partial(qr.SimplexRouter, 16, 8, overlap=0.5), "quadroute::"),
        (partial(qr.LatinRouter, 16, 8, seats=False), None),
        (partial(qr.SimplexRouter, 16, 8), None),
        (partial(qr.TopKRouter, 16, 8, balance="quantile", noise=0.1, capacity_factor=1.0), None),
    ],
)
def test_operators_that_wait_on_the_default_gpu_path_are_named(router, operator, monkeypatch):
    monkeypatch.delenv("QUADROUTE_TRITON")
    with pytest.warns(match=f"wait in {operator}") if operator else warnings.catch_warnings(action="error"):
        check_router(router, skip=tuple(set(CHECKS) - {"no_host_wait"}))


def test_every_check_has_a_broken_router():
    assert {check for check, _, _ in BROKEN} == set(CHECKS)


def test_all_failures_are_reported_together():
    with pytest.raises(AssertionError) as caught:
        check_router(CountsInForward())
    assert {"checkpointing", "validation"} <= set(caught.value.failures)


def test_the_router_and_the_random_state_are_left_alone():
    router = Sound().eval()
    random = torch.get_rng_state()
    with torch.no_grad():
        check_router(router)
    assert torch.equal(random, torch.get_rng_state())
    assert not router.training and not router.bias.any() and router.weight.grad is None


@pytest.mark.parametrize("source", [Sound, qr.HashRouter, ROUTERS["top-k"]])
def test_classes_and_factories_are_built(source):
    assert "padding" in check_router(source)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"quadroute\.Router"):
        check_router(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="cannot skip paddin;"):
        check_router(Sound, skip=("paddin",))
