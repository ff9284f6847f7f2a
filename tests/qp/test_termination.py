"""Problems on which the greedy rules cycle, so that the least-index rule is what ends the run."""

import numpy as np
import pytest
import torch

import quadroute as qr
from quadroute.qp.direct import block_pivots
from quadroute.qp.iterative.descent import Descent
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.basis import Basis
from quadroute.qp.problem.faces import CholeskyFaces
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.problem.settings import Settings

# Block exchanges from the empty face go round a cycle on this problem.
CYCLE_A, CYCLE_B = [[39, 34, -30], [34, 36, -36], [-30, -36, 43]], [2, 5, -6]

# Beale's linear program, whose first vertex is degenerate.
BEALE_B = np.array([[1, 0, 0, 0.25, -8, -1, 9], [0, 1, 0, 0.5, -12, -0.5, 3], [0, 0, 1, 0, 0, 1, 0]])
BEALE_C, BEALE_GAINS = np.array([0.0, 0, 1]), np.array([0, 0, 0, 0.75, -20, 0.5, -6])
BEALE_X = [0.75, 0, 0, 1, 0, 1, 0]


def faces_of(A, b, B=None, c=None):
    arguments = Arguments(*(None if array is None else np.array([array], float) for array in (A, b, B, c)))
    return CholeskyFaces(Quadratic.of(Problem.of(arguments, Settings(), factors=True)))


def test_least_index_exchanges_end_a_cycle_of_block_pivots(monkeypatch):
    faces, empty = faces_of(CYCLE_A, CYCLE_B), torch.zeros(1, 3, dtype=torch.bool)
    x, _ = block_pivots.block_pivots(faces, empty, 50)
    np.testing.assert_allclose(x[0], qr.solve(CYCLE_A, CYCLE_B).x)
    monkeypatch.setattr(block_pivots, "_PATIENCE", 1000)
    assert block_pivots.block_pivots(faces, empty, 50) == (None, 50)


def test_least_index_exchanges_leave_a_degenerate_vertex(monkeypatch):
    exchanges, exchange = [], Basis.exchange
    monkeypatch.setattr(Basis, "exchange", lambda *args: exchanges.append(args) or exchange(*args))
    faces = faces_of(np.zeros((7, 7)), BEALE_GAINS, BEALE_B, BEALE_C)
    outcome = Descent(faces, torch.eye(7).double()[2:3]).run()
    assert exchanges and outcome.status == 0
    np.testing.assert_allclose(outcome.x[0], BEALE_X)


def test_beales_program_is_solved_on_every_path(path):
    solution = qr.solve(np.zeros((7, 7)), BEALE_GAINS, B=BEALE_B, c=BEALE_C, method=path)
    assert solution.objective == pytest.approx(-1.25)
    np.testing.assert_allclose(solution.x, BEALE_X)
