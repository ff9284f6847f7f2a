"""Equality constraints whose structure is blurred by rounding to float32."""

import numpy as np
import pytest
import torch

import quadroute as qr
from tests.qp.problems import fault, hostile


@pytest.mark.parametrize("seed", [20, 119, 149, 275, 302, 326, 665, 863, 1013, 1508, 2741, 2792])
def test_rounding_neither_adds_a_constraint_nor_makes_one_infeasible(seed, path):
    case = hostile(seed)
    assert fault(case, case.solve_in_float32(method=path).x) is None


def test_a_redundant_row_changes_neither_x_nor_its_gradient(method, device):
    generator = torch.Generator().manual_seed(0)
    rows, x, b = (torch.rand(shape, generator=generator).to(device) for shape in ((2, 6), (3, 6), (3, 6)))
    results, A = [], torch.eye(6, device=device)
    for B in (rows, torch.cat([rows, 0.3 * rows[:1] + 0.7 * rows[1:]])):
        answer = qr.solve(A, b.requires_grad_(), B=B, c=x @ B.T, method=method).x
        results.append((answer, *torch.autograd.grad(answer.square().sum(), b)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_a_redundant_row_that_contradicts_the_others_is_infeasible(method):
    A, b, B = np.eye(3, dtype=np.float32), np.ones(3, np.float32), np.float32([[1, 2, 3], [0.1, 0.2, 0.3]])
    solution = qr.solve(A, b, B=B, c=[[1, 0.1], [1, 0.2]], method=method, check=False)
    assert solution.status.tolist() == ["optimal", "infeasible"]
