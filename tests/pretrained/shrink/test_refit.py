from dataclasses import replace

import pytest
import torch

from quadroute.pretrained.shrink.stages import refit
from quadroute.runtime.errors import InputError


def output(layer):
    return replace(layer, rest=layer.rest.clone()).finish()


def problem(layer):
    """The layer with fewer experts, and the output that it had."""
    return replace(layer, mixture=layer.mixture.keep(torch.arange(6), 2)), output(layer)


def fit(layer, target, real=None):
    real = torch.ones_like(target[:, 0], dtype=torch.bool) if real is None else real
    return refit.Refit.fit(replace(layer, rest=layer.rest.clone()), target, real, total=lambda sums: sums)


def dense_solution(layer, target):
    """The same ridge regression with its matrix written out."""
    mixture, inputs, error = layer.mixture, layer.inputs, target - output(layer)
    experts, weights = mixture.gate.route(mixture.gate.logits(inputs))
    gates = torch.zeros_like(inputs[:, :6]).scatter(1, experts, weights)
    Z = torch.cat([gates[:, [e]] * mixture.neurons(e, inputs) for e in range(6)], 1)
    roots = (target.square().sum(1) + 4 * error.square().sum(1)).rsqrt()[:, None]
    A = (Z * roots).T @ (Z * roots)
    ridge = 20 / (512 * 2 / 96) * (A.diag() + A.diag().mean()) / 2
    change = torch.linalg.solve(A + ridge.diag(), (Z * roots).T @ (error * roots)) / layer.gain
    return change.view(6, 16, -1).mT


@pytest.mark.parametrize(("steps", "tolerance"), [(12, 1e-3), (refit._STEPS, 0.05)])
def test_cg_reaches_the_dense_solution_and_two_steps_come_close(last_layer, monkeypatch, steps, tolerance):
    monkeypatch.setattr(refit, "_STEPS", steps)
    layer, target = problem(last_layer("granitemoe"))
    expected = dense_solution(layer, target)
    assert (fit(layer, target)[0].down - layer.mixture.down - expected).norm() < tolerance * expected.norm()


def test_the_returned_output_is_that_of_the_new_matrices(last_layer):
    layer, target = problem(last_layer("gpt_oss"))
    stage, returned = fit(layer, target)
    refitted = replace(layer, mixture=stage.apply(layer.mixture))
    torch.testing.assert_close(returned, output(refitted), atol=1e-4, rtol=0)
    assert (returned - target).norm() < (output(layer) - target).norm()


def test_an_expert_that_only_padding_reaches_is_not_refitted(last_layer):
    layer, target = problem(last_layer("granitemoe"))
    real = (layer.mixture.gate.route(layer.mixture.gate.logits(layer.inputs))[0] != 0).all(1)
    down = fit(layer, target, real)[0].down
    assert down[0].equal(layer.mixture.down[0]) and not down[1].equal(layer.mixture.down[1])


def test_one_token_with_a_massive_activation_does_not_decide_the_fit(last_layer):
    layer, target = problem(last_layer("granitemoe"))
    usual = fit(layer, target)[0].down
    layer.rest[0] *= 3000
    assert (fit(layer, target)[0].down - usual).norm() < 0.3 * (usual - layer.mixture.down).norm()


def test_a_changed_layer_that_overflows_is_named(last_layer):
    layer, target = problem(last_layer("granitemoe"))
    layer.rest[0] = torch.inf
    with pytest.raises(InputError, match=r"layer 2 of .* gives NaN or infinity"):
        fit(layer, target)
