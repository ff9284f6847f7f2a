"""The linear system behind every gradient: A u + B'w = g and B u = 0, on the solution's support."""

from dataclasses import replace

import torch
from torch import Tensor

from quadroute.qp.basis import choose_basis
from quadroute.qp.faces import CholeskyFaces, ConjugateFaces, Faces, loose_variables
from quadroute.qp.kernel.adjoint import adjoint_batch
from quadroute.qp.kernel.products import normal_equations
from quadroute.qp.matrices import as_tensor
from quadroute.qp.paths import fits_triton, on_host, picks_direct
from quadroute.qp.problem import Problem, build_problem
from quadroute.qp.records import Batch, Settings
from quadroute.qp.redundancy import without_redundant_rows
from quadroute.qp.wide import is_wide

_KERNEL_SIZE = 512
_REFINEMENTS = 2
# About what CG spends on one problem. Forming A takes one product for each variable.
_PRODUCTS = 8


def solve_adjoint(batch: Batch, settings: Settings, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Returns u, and w with one entry for each row of the batch's B."""
    rows = 0 if batch.B is None else batch.B.shape[1]
    if not len(x):
        return torch.zeros_like(x), x.new_zeros(0, rows)
    if fits_triton(batch, settings):
        from quadroute.qp.gpu.launch import adjoint_on_device

        return adjoint_on_device(batch, settings, x, g), x.new_zeros(len(x), 0)
    batch = without_redundant_rows(batch, settings)
    direct = picks_direct(batch, settings.method)
    is_cheap_to_form = direct or batch.is_dense or x.shape[1] <= _PRODUCTS * len(x)
    if x.shape[1] <= _KERNEL_SIZE and is_cheap_to_form:
        host = on_host(batch)
        A, _ = normal_equations(host.matrix, host.vector, settings)
        points, slopes = (as_tensor(t).cpu().contiguous().numpy() for t in (x, g))
        u, w = map(torch.from_numpy, adjoint_batch(A, host.B, points, slopes, settings))
        return u.to(x), w.to(x)
    pairs, factors = [], direct and not is_wide(batch, settings)
    for p in range(len(x)):
        problem = replace(build_problem(batch.part(p, p + 1), settings)[0], allowed=x[p : p + 1] > 0)
        faces: Faces = (
            CholeskyFaces(problem, problem.hessian.dense()[0]) if factors else ConjugateFaces(problem)
        )
        pairs.append(_solve_one(problem, faces, as_tensor(g[p : p + 1])))
    return torch.cat([u for u, _ in pairs]).to(x), torch.cat([w[:, :rows] for _, w in pairs]).to(x)


def _solve_one(problem: Problem, faces: Faces, g: Tensor) -> tuple[Tensor, Tensor]:
    basis = choose_basis(problem, problem.allowed.double())
    loose = loose_variables(basis, problem.allowed)
    u, gradient = torch.zeros_like(g), -g
    for _ in range(_REFINEMENTS):
        u += faces.newton(basis, loose, gradient, problem.settings.tol**0.6)
        gradient = problem.hessian.times(u) - g
    return u, basis.multipliers(gradient)
