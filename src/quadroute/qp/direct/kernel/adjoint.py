"""Solve A u + B'w = g and B u = 0 on each of many supports: the system behind gradients and refinement."""

from typing import Any

import numpy as np

from quadroute.qp.direct.kernel.certifying import refresh_gradient
from quadroute.qp.direct.kernel.equalities import eliminate_rows, eliminate_sum, open_tableau, reduce_gradient
from quadroute.qp.direct.kernel.loading import load_matrix
from quadroute.qp.direct.kernel.tableau import minimise_on_face
from quadroute.qp.direct.kernel.vectors import LANES, address, store
from quadroute.qp.direct.kernel.workspace import Workspace, allocate, carve
from quadroute.qp.problem.problem import Problem
from quadroute.runtime.kernels import kernel, step
from quadroute.runtime.threads import parallel_for


@step
def _load_face(w: Workspace, x: Any, g: Any) -> bool:
    """Mark the support in x and in `answer`, and start from u = 0. False if the support is empty."""
    for row in (w.x, w.answer, w.linear, w.gradient, w.free):
        store(row, w.width - LANES, 0.0)
    found = False
    for i in range(w.size):
        inside = x[i] > 0
        w.x[i] = w.answer[i] = inside
        w.free[i], w.margin[i] = 0.0, 0.0 if inside else np.inf
        w.linear[i] = g[i] * w.unit[i] if inside else 0.0
        w.gradient[i] = -w.linear[i]
        found |= inside
    return found


@kernel
def _adjoint_range(
    first: int, last: int, inputs: Any, equalities: Any, outputs: Any, memory: Any, options: Any
) -> None:
    simplex, dependent = options
    A, x, g = inputs
    u, multipliers = outputs
    size, repeat = x.shape[1], len(x) // len(A)
    w = carve(memory, size, 0)
    matrix_ends = first
    for p in range(first, last):
        if p >= matrix_ends:
            matrix_ends = (p // repeat + 1) * repeat
            load_matrix(w, address(A, p // repeat * size * size), 0.0)
        if not _load_face(w, address(x, p * size), address(g, p * size)):
            continue
        rank, v = int(simplex), address(multipliers, p * multipliers.shape[1])
        if equalities is not None:
            B, mixing = equalities[0][p // (len(x) // len(equalities[0]))], equalities[1]
            rank = eliminate_rows(w, B, mixing, dependent)
            reduce_gradient(w, B, mixing, rank, v)
        elif simplex:
            eliminate_sum(w)
        open_tableau(w, rank)
        minimise_on_face(w, w.answer, rank)
        for i in range(size):
            u[p, i] = w.x[i] * w.unit[i]
        if equalities is not None:
            refresh_gradient(w)
            reduce_gradient(w, B, mixing, rank, v)
        elif simplex:
            refresh_gradient(w)
            v[0] = -w.gradient[w.basics[0]] * w.scale[w.basics[0]]


def adjoint_batch(
    problem: Problem, A: np.ndarray, x: np.ndarray, g: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns u and w. The support is where x is positive."""
    (count, size, rows), B = problem.shape, problem.B
    outputs = (np.zeros((count, size)), np.zeros((count, rows)))
    options = (problem.settings.simplex, problem.settings.precision.dependent)

    def run(first: int, last: int) -> None:
        equalities = None if B is None else (B, np.empty((rows, rows)))
        memory = allocate(size, size + 2 * rows + 2)
        _adjoint_range(first, last, (A, x, g), equalities, outputs, memory, options)

    parallel_for(run, count, grain=1 + 80_000 // (size * size + 16))
    return outputs
