"""The short cut for small CPU tensors cannot be told from the custom operator."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import quadroute as qr
from quadroute.qp import small_tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_every_field_matches_the_operator(dtype, batch, method, monkeypatch):
    Z, y = torch.randn(5, 9, dtype=dtype).T, torch.randn(*batch, 9, dtype=dtype)
    short = qr.nnls(Z, y, simplex=True, method=method)
    monkeypatch.setattr(small_tensors, "_MAX_NUMBERS", 0)
    full = qr.nnls(Z, y, simplex=True, method=method)
    for name in ("x", "objective", "residual", "multipliers", "solved", "pivots", "matvecs", "condition"):
        torch.testing.assert_close(getattr(short, name), getattr(full, name))


def test_a_parameter_can_still_be_resized():
    b = torch.nn.Parameter(torch.ones(3))
    with torch.no_grad():
        qr.solve(torch.eye(3), b)
    assert b.untyped_storage().resizable()


def test_tracers_and_transforms_see_the_solve():
    def project(A, b):
        return qr.solve(A, b).x

    A, b = torch.eye(3), torch.tensor([[1.0, -1.0, 2.0], [-3.0, 4.0, 5.0]])
    torch.testing.assert_close(make_fx(project)(A, b[0])(A, b[1]), b[1].relu())
    torch.testing.assert_close(torch.vmap(project, (None, 0))(A, b), b.relu())
