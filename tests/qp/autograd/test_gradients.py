"""Implicit gradients: against finite differences, and under torch.compile."""

import pytest
import torch
from scipy import sparse
from torch.autograd import gradcheck

import quadroute as qr
from quadroute.qp import plan
from quadroute.qp.problem.settings import Settings


def leaves(*tensors, device="cpu"):
    return [tensor.to(device, torch.float64).requires_grad_() for tensor in tensors]


def outputs(solution):
    return solution.x, solution.objective


def passes(function, inputs):
    # A GPU's sparse products add in no fixed order.
    return gradcheck(function, inputs, atol=1e-5, fast_mode=True, nondet_tol=1e-9)


@pytest.mark.parametrize("simplex", [False, True])
@pytest.mark.parametrize("matrices", [(), (3,), (2, 1)])
def test_gradients_of_a_b_z_and_y(device, method, simplex, matrices):
    Z, y, b = leaves(torch.randn(*matrices, 8, 5), torch.randn(3, 8), torch.randn(3, 5), device=device)
    options = {"simplex": simplex, "method": method, "tol": 1e-13}
    assert passes(
        lambda A, b: outputs(qr.solve(A, b, **options)), (*leaves((Z.mT @ Z).detach(), device=device), b)
    )
    assert passes(lambda Z, y: outputs(qr.nnls(Z, y, ridge=0.1, **options)), (Z, y))


@pytest.mark.parametrize("kernel_size", [512, 0])
def test_gradients_of_the_constraints(method, kernel_size, monkeypatch):
    monkeypatch.setattr(plan, "CHECKED_SIZE", kernel_size)
    B = torch.rand(2, 7)
    inputs = leaves(torch.randn(10, 7), torch.randn(2, 10), B, B.mean(1))
    assert passes(
        lambda Z, y, B, c: outputs(qr.nnls(Z, y, B=B, c=c, simplex=True, method=method, tol=1e-13)), inputs
    )


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", ["operator", "sparse", "preconditioned"])
def test_gradients_reach_what_an_implicit_matrix_is_made_of(device, form):
    def both(Z, y, c):
        options = {"B": torch.arange(1.0, 6, device=device), "c": c, "tol": 1e-13}
        matrices = [Z, Z.T @ Z]
        if form == "operator":
            matrices = [
                qr.Operator(lambda x, M=M: x @ M.T, M.shape, rmatvec=lambda r, M=M: r @ M) for M in matrices
            ]
        elif form == "sparse":
            matrices = [M.to_sparse() for M in matrices]
        else:
            options["preconditioner"] = lambda rows: rows / 8
        return *outputs(qr.nnls(matrices[0], y, **options)), *outputs(qr.solve(matrices[1], y @ Z, **options))

    assert passes(both, leaves(torch.randn(8, 5), torch.randn(2, 8), torch.tensor([3.0]), device=device))


def test_gradients_pass_through_a_scipy_matrix():
    Z = sparse.csr_array(torch.randn(8, 5).double().numpy())
    assert passes(lambda y: outputs(qr.nnls(Z, y, simplex=True)), leaves(torch.randn(2, 8)))


def test_masked_and_empty_batches_have_finite_gradients(device):
    A, b = leaves(torch.eye(3), torch.tensor([[0.5, 0.25, -torch.inf], [-torch.inf] * 3]), device=device)
    qr.solve(A, b, simplex=True, check=False).x[:, 0].sum().backward()
    assert b.grad.tolist() == [[0.5, -0.5, 0], [0, 0, 0]] and A.grad.isfinite().all()
    for matrix in (A, A.expand(0, 3, 3)):
        (gradient,) = torch.autograd.grad(qr.solve(matrix, b[:0], simplex=True).x.sum(), A)
        assert not gradient.any()


def test_a_solve_is_one_graph_under_torch_compile(device):
    def loss(Z, y, c):
        first = qr.solve(Z.mT @ Z, y[:, :4], simplex=True, check=False)
        second = qr.nnls(Z, y, B=torch.ones(1, 4, device=device), c=c)
        return first.x.square().sum() + second.x[:, 0].sum() + second.objective.sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for count in (3, 5):
        inputs = leaves(torch.randn(count, 6, 4), torch.randn(count, 6), torch.tensor([2.0]), device=device)
        torch.testing.assert_close(*(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)))


def test_an_operator_works_under_torch_compile():
    def loss(diagonal):
        return qr.solve(qr.Operator(lambda x: x * diagonal, (3, 3)), torch.ones(3).double()).x.sum()

    (diagonal,) = leaves(torch.tensor([1.0, 2, 4]))
    torch.compile(loss, backend="aot_eager")(diagonal).backward()
    torch.testing.assert_close(diagonal.grad, -(diagonal.detach() ** -2))


def test_forward_mode_is_refused_rather_than_zero():
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda b: qr.solve(torch.eye(3), b).x, (torch.ones(3),), (torch.ones(3),))


def test_the_custom_operator_keeps_its_contract():
    A, b = leaves(torch.eye(3)[None], torch.randn(4, 3))
    qr.solve(A, b)
    settings = Settings(simplex=True)
    torch.library.opcheck(torch.ops.quadroute.solve, (A, b, None, None, None, *settings))
