"""Least squares with many more columns than rows."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

import quadroute as qr
from quadroute.qp import plan
from quadroute.qp.direct import wide
from quadroute.qp.status import DOUBTFUL


@pytest.fixture(autouse=True)
def answers(monkeypatch):
    """Send small problems this way too, and keep what it gave."""
    found = []
    monkeypatch.setattr(plan, "WIDE_ENTRIES", 0)
    monkeypatch.setattr(plan, "solve_wide", lambda *args: found.append(wide.solve_wide(*args)) or found[-1])
    return found


def awkward(seed):
    """Repeated and zero columns, uneven scales, and a y that is in or out of reach."""
    rng = np.random.default_rng(seed)
    Z = rng.random((int(rng.integers(1, 40)), 300)) - rng.choice([0, 0.5])
    Z[:, :20], Z[:, 20] = Z[:, 21:41], 0
    Z *= 10 ** (rng.uniform(-1, 1, 300) * rng.choice([0, 3]))
    return Z, Z @ rng.dirichlet(np.ones(300)) + rng.choice([0, 1]) * rng.normal(size=len(Z))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_the_fit_is_as_close_as_scipys(dtype, answers):
    for Z, y in map(awkward, range(40)):
        x = qr.nnls(dtype(Z), dtype(y)).x
        slack = (1e-9 if dtype == np.float64 else 1e-4) * np.linalg.norm(y)
        assert np.linalg.norm(Z @ x - y) <= nnls(Z, y)[1] + slack
    assert len(answers) == 40 and all(answer.status <= DOUBTFUL for answer in answers)


def test_the_simplex_matches_the_solve_on_all_columns(answers):
    for Z, y in map(awkward, range(40)):
        found, whole = qr.nnls(Z, y, simplex=True), qr.solve(Z.T @ Z, Z.T @ y, simplex=True)
        assert found.objective == pytest.approx(whole.objective, rel=1e-9)
        assert found.x.sum() == pytest.approx(1, abs=1e-14) and found.x.min() == 0
    assert len(answers) == 40 and all(answer.status <= DOUBTFUL for answer in answers)


def test_a_batch_starts_from_an_earlier_answer():
    rng = np.random.default_rng(0)
    Z, y = rng.random((2, 1, 30, 400)), rng.random((3, 30))
    cold = qr.nnls(Z, y)
    warm = qr.nnls(Z, y, start=cold)
    np.testing.assert_allclose(warm.x, cold.x, atol=1e-10)
    assert not warm.pivots.any()


def test_nan_in_any_column_is_found():
    Z, y = awkward(0)
    Z[0, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        qr.nnls(Z, y)


def test_gradients_match_those_on_the_support_alone(device):
    Z, y = torch.rand(20, 600, device=device).double(), torch.randn(20, device=device).double() + 0.5
    x = qr.nnls(Z, y.requires_grad_()).x
    narrow = torch.linalg.pinv(Z[:, x > 0]) @ y
    torch.testing.assert_close(*(torch.autograd.grad(v.square().sum(), y) for v in (x, narrow)))
