"""A solve on tensors is an ordinary torch operator."""

import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import quadroute as qr
from quadroute.qp import plan
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.settings import Settings


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_every_field_matches_that_from_arrays(dtype, batch, method):
    Z, y = torch.randn(5, 9, dtype=dtype).T, torch.randn(*batch, 9, dtype=dtype)
    tensors, arrays = (
        qr.nnls(*pair, simplex=True, method=method) for pair in ((Z, y), (Z.numpy(), y.numpy()))
    )
    for name in (
        "x",
        "objective",
        "residual",
        "misfit",
        "multipliers",
        "solved",
        "pivots",
        "matvecs",
        "condition",
    ):
        torch.testing.assert_close(
            getattr(tensors, name), torch.tensor(getattr(arrays, name)), check_dtype=False
        )
    assert tensors.x.dtype == tensors.misfit.dtype == dtype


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


def test_no_float64_goes_to_apples_gpus():
    """A stand-in for MPS, where a float64 tensor is an error."""

    class OnMps(torch.Tensor):
        device = torch.device("mps")

    moved = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and args[1] == OnMps.device:
                moved.append(args[0].dtype)
                return args[0]
            return function(*args, **kwargs or {})

    A, b = (tensor.as_subclass(OnMps) for tensor in (torch.eye(3)[None], torch.ones(1, 3)))
    for method in ("direct", "cg"):
        with Watch():
            outcome = plan.solve_on_tensors(Arguments(A, b), Settings(method=method, single=True))
        assert outcome.x.tolist() == [[1, 1, 1]]
    assert set(moved) == {torch.float32, torch.int32}


AT_EXIT = """
import atexit, os, sys

@atexit.register
def solve_last():
    before, b = dict(os.environ), torch.ones(2, requires_grad=True)
    qr.solve(torch.eye(2), b).x.sum().backward()
    print(b.grad.tolist(), before == os.environ, "torch._dynamo" in sys.modules)

import torch, quadroute as qr
qr.solve
"""


def test_a_solve_works_in_an_exit_handler_and_leaves_the_process_alone():
    assert subprocess.check_output([sys.executable, "-c", AT_EXIT], text=True) == "[1.0, 1.0] True False\n"


@pytest.mark.parametrize("name", ["solve", "solve_adjoint"])
def test_the_compiler_keeps_a_solve_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.quadroute, name).default.tags
