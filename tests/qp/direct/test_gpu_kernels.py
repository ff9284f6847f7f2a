"""The Triton kernels against the CPU path."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import quadroute as qr
from quadroute.qp.plan import solve_adjoint
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.settings import Settings, check_settings
from quadroute.qp.status import NAMES
from tests.qp.problems import fault, hostile

launch = pytest.importorskip("quadroute.qp.direct.gpu.launch")
pytestmark = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def settings_for(vector, simplex):
    single = vector.dtype == torch.float32
    return check_settings(Settings(simplex, check=False), None, single=single, coarse=single)


def on_kernel(device, matrix, vector, simplex=True):
    outcome = launch.solve_on_device(matrix.to(device), vector.to(device), settings_for(vector, simplex))
    return type(outcome)(*(part.cpu() for part in outcome))


def random_batch(matrices, count, size, dtype):
    Z = torch.randn(matrices, 2 * size, size, dtype=torch.float64) / (2 * size) ** 0.5
    b = torch.randn(count, size, dtype=torch.float64) * (1 if size > 40 else 0.4)
    b[::3, 1::4] = -torch.inf
    return (Z.mT @ Z).to(dtype), b.to(dtype)


@pytest.mark.parametrize(
    ("matrices", "count", "size", "dtype", "simplex"),
    [
        (19, 19, 2, torch.float32, True),
        (1, 21, 7, torch.float32, True),
        (3, 9, 5, torch.float64, False),
        (7, 7, 19, torch.float32, True),
        (1, 3, 17, torch.float32, False),
        (1, 2, 50, torch.float64, True),
        (1, 1, 256, torch.float32, True),
    ],
)
def test_forward_and_backward_match_the_cpu(kernel_device, matrices, count, size, dtype, simplex):
    A, b = random_batch(matrices, count, size, dtype)
    expected = qr.solve(A[:, None], b.view(matrices, -1, size), simplex=simplex)
    outcome = on_kernel(kernel_device, A, b, simplex)
    close = {"atol": 2e-5, "rtol": 2e-5} if dtype == torch.float32 else {"atol": 1e-11, "rtol": 1e-11}
    assert not outcome.status.any()
    assert torch.equal(outcome.x > 0, expected.x.flatten(0, 1) > 0)
    for name in ("x", "objective", "multipliers"):
        torch.testing.assert_close(getattr(outcome, name), getattr(expected, name).flatten(0, 1), **close)
    g, settings = torch.randn_like(b), settings_for(b, simplex)
    A_there, x_there, g_there = (t.to(kernel_device) for t in (A, outcome.x, g))
    u = launch.adjoint_on_device(A_there, settings, x_there, g_there)
    torch.testing.assert_close(u.cpu(), solve_adjoint(Arguments(A, b), settings, outcome.x, g)[0], **close)


def test_least_squares_matches_the_cpu(kernel_device):
    Z, y = torch.randn(1, 4, 6, dtype=torch.float64), torch.randn(5, 4, dtype=torch.float64)
    outcome = on_kernel(kernel_device, Z.mT @ Z, y @ Z[0])
    torch.testing.assert_close(outcome.objective, qr.nnls(Z, y, simplex=True).objective)


@pytest.mark.parametrize("simplex", [False, True])
def test_hostile_problems_are_solved(kernel_device, simplex):
    size, seeds = (33, 3000) if kernel_device.type == "cuda" else (8, 100)
    cases = [hostile(seed) for seed in range(int(simplex), seeds, 3)]
    cases = [case for case in cases if len(case.b) <= size]
    A, b = np.zeros((len(cases), size, size)), np.full((len(cases), size), -np.inf)
    for p, case in enumerate(cases):
        A[p, : len(case.b), : len(case.b)], b[p, : len(case.b)] = case.A, case.b
    outcome = on_kernel(kernel_device, torch.tensor(A), torch.tensor(b), simplex)
    solved = (outcome.status == 0).numpy()
    assert solved.mean() > 0.97
    for p in np.flatnonzero(solved):
        assert fault(cases[p], outcome.x[p, : len(cases[p].b)].numpy()) is None


def test_float64_finishes_what_float32_cannot_certify(kernel_device):
    Z = torch.randn(1, 3, 16) * torch.logspace(-3, 3, 16)
    outcome = on_kernel(kernel_device, Z.mT @ Z, 1e-2 * torch.randn(8, 3) @ Z[0])
    assert not outcome.status.any()
    assert (outcome.residual <= 1e-5).all()


def test_a_huge_entry_of_b_excuses_no_other_variable(kernel_device):
    A = torch.tensor([[[1.0, 0, 0], [0, 2, 1], [0, 1, 2]]])
    outcome = on_kernel(kernel_device, A, torch.tensor([[1e17, 4, 5]]), simplex=False)
    assert outcome.status.any() or torch.allclose(outcome.x[0, 1:], torch.tensor([1.0, 2]))


def test_large_scores_keep_their_differences(kernel_device):
    outcome = on_kernel(kernel_device, torch.eye(3)[None], torch.tensor([[3e8, 3e8, 1e8]]))
    assert outcome.x.tolist() == [[0.5, 0.5, 0.0]]


@pytest.mark.parametrize("size", [3, 70])
def test_each_fault_has_its_status(kernel_device, size):
    A, b = torch.eye(size).repeat(7, 1, 1), torch.zeros(7, size)
    b[:, 0] = 2
    A[1, 0, 1], A[2, 0, 1], b[4, 2], b[5], b[6, 1] = torch.nan, 0.5, torch.nan, -torch.inf, torch.inf
    A[3, 1, 2] = A[3, 2, 1] = 2
    outcome = on_kernel(kernel_device, A, b)
    expected = [
        "optimal",
        "not_finite",
        "not_symmetric",
        "not_convex",
        "not_finite",
        "infeasible",
        "not_finite",
    ]
    assert NAMES[outcome.status.numpy()].tolist() == expected
    assert outcome.x[0, 0] == 1 and not outcome.x[5].any() and outcome.x[4].isnan().all()


def test_no_minimum_is_never_optimal(kernel_device):
    A = torch.tensor([[[1.0, -1.0], [-1.0, 1.0]]], dtype=torch.float64)
    outcome = on_kernel(kernel_device, A, torch.ones(1, 2, dtype=torch.float64), simplex=False)
    assert NAMES[int(outcome.status)] == "unbounded"


def test_every_kernel_compiles_for_sm_80_and_sm_90():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.qp.direct.compile_kernels", "80", "90"]
    built = subprocess.check_output(command, cwd=Path(__file__).parents[3], env=environment, text=True)
    assert set(built.split()) == {
        f"{k}_kernel:sm_{sm}" for k in ("check", "solve", "adjoint") for sm in (80, 90)
    }


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [4, 24, 64, 200])
def test_large_batches_on_a_gpu_never_wait_for_the_host(size, dtype):
    A, b = random_batch(1, 200_000 // size * 8, size, dtype)
    b = b * 0.2
    A_there, b_there = A.cuda(), b.cuda().requires_grad_()
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            solution = qr.solve(A_there, b_there, simplex=True, check=False)
            (gradient,) = torch.autograd.grad(solution.x.square().sum(), b_there)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert solution.solved.all() and gradient.isfinite().all()
    # The kernel stops at `tol`, and x can be off by that times the condition number, about 40.
    tol = 1e-5 if dtype == torch.float32 else 1e-10
    torch.testing.assert_close(solution.x.cpu(), qr.solve(A, b, simplex=True).x, atol=40 * tol, rtol=0)
