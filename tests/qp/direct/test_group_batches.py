"""`solve` and `nnls` with one simplex for each group, against the general method."""

import numpy as np
import pytest
import torch

import quadroute as qr


def shares(seed, count, ranks=8, groups=9):
    """Each of three times `groups` variables loads one rank, so Z is far from full rank."""
    rng = np.random.default_rng(seed)
    Z = np.eye(ranks)[rng.integers(ranks, size=(count, 3 * groups))].mT
    B = np.eye(groups)[rng.permuted(np.tile(np.arange(3 * groups) % groups, (count, 1)), axis=1)].mT
    c = rng.integers(0, 200, (count, groups)) * 1.0
    return Z, c.sum(1, keepdims=True) / ranks + 30 * rng.normal(size=(count, ranks)), B, c


@pytest.mark.parametrize("ridge", [0.0, 0.1])
def test_a_batch_with_its_own_z_and_b_for_each_problem_matches_the_general_method(ridge):
    Z, y, B, c = shares(0, 200)
    found, general = (qr.nnls(Z, y, B=factor * B, c=factor * c, ridge=ridge) for factor in (1, 2))
    assert set(found.method) == {"groups"} and "groups" not in general.method
    np.testing.assert_allclose(found.misfit, general.misfit, rtol=1e-10)
    np.testing.assert_allclose(found.objective, general.objective, rtol=1e-12)
    np.testing.assert_allclose(np.einsum("pmn,pn->pm", B, found.x), c, rtol=1e-14)
    errors = np.einsum("prn,pn->pr", Z, found.x) - y
    slack = (
        np.einsum("prn,pr->pn", Z, errors) + ridge * found.x + np.einsum("pmn,pm->pn", B, found.multipliers)
    )
    assert slack.min() > -1e-9 and np.abs(slack * found.x).max() < 1e-8


def test_bad_problems_are_named_and_leave_the_others_alone():
    Z, y, B, c = shares(1, 6)
    A, b = Z.mT @ Z, np.einsum("prn,pr->pn", Z, y)
    c[1, 0], b[2, 0], b[4, 0] = -1, np.nan, -np.inf
    A[3] -= np.eye(27)
    B[5, 0], B[5, 1] = B[5, 0] + B[5, 1], 0
    solution = qr.solve(A, b, B=B, c=c, check=False)
    assert solution.status.tolist() == [
        "optimal",
        "infeasible",
        "not_finite",
        "not_convex",
        "optimal",
        "infeasible",
    ]
    assert solution.method[0] == "groups" and solution.x[4, 0] == 0


def test_gradients_reach_the_totals():
    B, Z = torch.eye(3).repeat(1, 2), torch.randn(9, 6).double()
    inputs = [tensor.double().requires_grad_() for tensor in (torch.randn(9), 1 + torch.rand(3))]
    assert torch.autograd.gradcheck(lambda y, c: qr.nnls(Z, y, B=B, c=c).x, inputs)
