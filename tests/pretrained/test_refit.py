from dataclasses import replace

import torch

from quadroute.pretrained.refit import refit_layer


def problem(last_layer, family="granitemoe"):
    layer, rest, inputs = last_layer(family)
    target = layer.finish(rest.clone(), inputs)
    smaller = layer.with_mixture(layer.mixture.keep(torch.arange(6), 2))
    return smaller, rest, inputs, target, torch.ones_like(inputs[:, 0], dtype=torch.bool)


def dense_solution(layer, rest, inputs, target):
    """The same ridge regression with its matrix written out."""
    mixture = layer.mixture
    error = target - layer.finish(rest.clone(), inputs)
    experts, weights = mixture.gate.route(mixture.gate.logits(inputs))
    gates = torch.zeros_like(inputs[:, :6]).scatter(1, experts, weights)
    Z = torch.cat([gates[:, [e]] * mixture.neurons(e, inputs) for e in range(6)], 1)
    roots = (target.square().sum(1) + 4 * error.square().sum(1)).rsqrt()[:, None]
    A = (Z * roots).T @ (Z * roots)
    ridge = 20 / (512 * 2 / 96) * (A.diag() + A.diag().mean()) / 2
    change = torch.linalg.solve(A + ridge.diag(), (Z * roots).T @ (error * roots)) / layer.gain
    return change.view(6, 16, -1).mT


def test_cg_reaches_the_dense_solution_and_two_steps_come_close(last_layer):
    layer, rest, inputs, target, real = problem(last_layer)
    expected = dense_solution(layer, rest, inputs, target)
    for options, tolerance in (({"steps": 12}, 1e-3), ({}, 0.05)):
        down, _ = refit_layer(layer, rest.clone(), inputs, target, real, **options)
        assert (down - layer.mixture.down - expected).norm() < tolerance * expected.norm()


def test_the_returned_output_is_that_of_the_new_matrices(last_layer):
    layer, rest, inputs, target, real = problem(last_layer, "gpt_oss")
    down, output = refit_layer(layer, rest.clone(), inputs, target, real)
    refitted = layer.with_mixture(replace(layer.mixture, down=down))
    torch.testing.assert_close(output, refitted.finish(rest.clone(), inputs), atol=1e-4, rtol=0)
    assert (output - target).norm() < (layer.finish(rest, inputs) - target).norm()


def test_an_expert_that_only_padding_reaches_is_not_refitted(last_layer):
    layer, rest, inputs, target, _ = problem(last_layer)
    real = (layer.mixture.gate.route(layer.mixture.gate.logits(inputs))[0] != 0).all(1)
    down, _ = refit_layer(layer, rest, inputs, target, real)
    assert down[0].equal(layer.mixture.down[0]) and not down[1].equal(layer.mixture.down[1])


def test_one_token_with_a_massive_activation_does_not_decide_the_fit(last_layer):
    layer, rest, inputs, target, real = problem(last_layer)
    usual, _ = refit_layer(layer, rest.clone(), inputs, target, real)
    rest[0] *= 3000
    disturbed, _ = refit_layer(layer, rest, inputs, target, real)
    assert (disturbed - usual).norm() < 0.3 * (usual - layer.mixture.down).norm()
