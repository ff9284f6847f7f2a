import pytest
import torch

import quadroute as qr
from benchmarks.solver_experiment.race import SOLVER, Race
from benchmarks.solver_experiment.rivals import RIVALS, Problems, adam, project


@pytest.fixture
def problems():
    Z = torch.randn(40, 6, dtype=torch.float64)
    return Problems(Z.T @ Z, torch.randn(3, 40, dtype=torch.float64) @ Z)


def test_projection_is_the_nearest_point_of_the_simplex():
    points = 2 * torch.randn(50, 7, dtype=torch.float64)
    torch.testing.assert_close(project(points), qr.solve(torch.eye(7).double(), points, simplex=True).x)


def test_adam_takes_the_steps_of_torchs_adam(problems):
    logits = torch.zeros_like(problems.b, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.1, eps=1e-16)
    for _, x in zip(range(10), adam(problems, torch.tensor(0.1).double()), strict=False):
        optimizer.zero_grad()
        problems.objective(logits.softmax(-1)).sum().backward()
        optimizer.step()
        torch.testing.assert_close(x, logits.softmax(-1).detach())


def test_every_rival_approaches_the_solvers_objective(problems):
    traces = Race(problems).traces(300)
    assert traces[SOLVER].gaps[-1] < 1e-12
    for name in RIVALS:
        assert traces[name].gaps[-1] < min(1e-2, traces[name].gaps[0] / 10), name
