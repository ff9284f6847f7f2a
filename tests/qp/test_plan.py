"""Each call takes the method that the decision tree in `plan.py` says."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import quadroute as qr
from quadroute.qp import plan
from quadroute.qp.outcome import METHODS
from tests.qp.problems import factor

RNG = np.random.default_rng(0)
Z, Y = RNG.normal(size=(12, 6)), RNG.normal(size=12)
PAIRS = np.kron(np.eye(3), [1, 1])
STIFF = sparse.diags_array([-1.0, 2.0001, -1.0], offsets=[-1, 0, 1], shape=(1025, 1025))
BLURRED, FLAT = (factor(RNG, 12, 6, condition) for condition in (1e10, 1e22))


@pytest.mark.parametrize(
    ("expected", "call"),
    [
        ("active_set", lambda: qr.nnls(Z, Y, simplex=True)),
        ("active_set", lambda: qr.nnls(sparse.csr_array(Z), Y)),
        ("active_set", lambda: qr.nnls(Z, Y, B=2 * PAIRS, c=1)),
        ("active_set", lambda: qr.nnls(Z, Y, B=PAIRS, c=1, start=np.ones(6))),
        ("groups", lambda: qr.nnls(Z, Y, B=PAIRS, c=1)),
        ("block_pivots", lambda: qr.solve(np.eye(1025), np.ones(1025))),
        ("wide", lambda: qr.nnls(np.random.default_rng(0).random((12, 800)), Y + 1)),
        ("cg", lambda: qr.solve(sparse.eye(1025), np.ones(1025))),
        ("cg", lambda: qr.solve(aslinearoperator(Z.T @ Z), Y @ Z)),
        ("cg", lambda: qr.solve(Z.T @ Z, Y @ Z, preconditioner=np.eye(6))),
        ("descent", lambda: qr.solve(np.zeros((2, 2)), np.ones(2), check=False)),
        ("refinement", lambda: qr.nnls(BLURRED, BLURRED.sum(1))),
        ("qr", lambda: qr.nnls(FLAT, FLAT.sum(1))),
    ],
)
def test_the_solution_names_its_method(expected, call):
    assert call().method == expected


def test_a_sparse_fit_that_cg_finds_hard_is_factored():
    solution = qr.nnls(STIFF, np.sin(np.arange(1025) / 100))
    assert solution.method != "cg" and solution.matvecs < 600


def test_the_tree_names_every_method():
    assert all(name in plan.__doc__ for name in METHODS)


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
def test_only_the_doubtful_problems_of_a_batch_go_on(wrap):
    matrices = np.stack([Z, BLURRED, FLAT])[:, None]
    x = np.random.default_rng(0).uniform(1, 2, (3, 2, 6))
    y = (matrices @ x[..., None])[..., 0] + [[[0.1]], [[0]], [[0]]] * Y
    solution = qr.nnls(wrap(matrices), wrap(y))
    assert solution.method.tolist() == [["active_set"] * 2, ["refinement"] * 2, ["qr"] * 2]
    np.testing.assert_allclose(solution.x[1:], x[1:], atol=1e-3)


def test_a_kernel_is_imported_without_torch():
    program = "import sys, quadroute.qp.direct.groups; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
