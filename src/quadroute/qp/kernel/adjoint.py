"""The backward pass: solve A u + B'w = g and B u = 0 on each solution's support."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import types

from quadroute.qp.kernel.certifying import refresh_gradient
from quadroute.qp.kernel.compiling import FLAG, GROUP, REAL, STACK, TABLE, WHOLE, compile_kernel
from quadroute.qp.kernel.equalities import eliminate_rows, eliminate_sum, open_tableau, reduce_gradient
from quadroute.qp.kernel.loading import load_matrix
from quadroute.qp.kernel.tableau import minimise_on_face
from quadroute.qp.kernel.vectors import LANES, address, step, store
from quadroute.qp.kernel.workspace import Workspace, allocate, carve
from quadroute.qp.records import Settings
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


def _adjoint_range(
    first: int, last: int, inputs: Any, equalities: Any, outputs: Any, memory: Any, options: Any
) -> None:
    simplex, dependent = options
    A, x, g = inputs
    u, multipliers = outputs
    size, repeat = x.shape[1], len(x) // len(A)
    w = carve(memory[0], memory[1], size, len(memory[1]) // 2)
    basics = address(memory[2], 0)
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
            rank = eliminate_rows(w, B, basics, mixing, dependent)
            reduce_gradient(w, B, basics, mixing, rank, v)
        elif simplex:
            eliminate_sum(w, basics)
        open_tableau(w, basics, rank)
        minimise_on_face(w, w.answer, rank)
        for i in range(size):
            u[p, i] = w.x[i] * w.unit[i]
        if equalities is not None:
            refresh_gradient(w)
            reduce_gradient(w, B, basics, mixing, rank, v)


@cache
def _compiled(general: bool) -> Callable[..., None]:
    return compile_kernel(
        _adjoint_range,
        WHOLE,
        WHOLE,
        GROUP((STACK, TABLE, TABLE)),
        GROUP((STACK, REAL[:, ::1])) if general else types.none,
        GROUP((REAL[:, ::1], REAL[:, ::1])),
        GROUP((REAL[::1], WHOLE[::1], WHOLE[::1])),
        GROUP((FLAG, REAL)),
    )


def adjoint_batch(
    A: np.ndarray, B: np.ndarray | None, x: np.ndarray, g: np.ndarray, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """Returns u, and w with one entry for each row of B. Inputs are contiguous float64."""
    count, size = x.shape
    rows = 0 if B is None else B.shape[1]
    outputs = (np.zeros((count, size)), np.zeros((count, rows)))
    kernel = _compiled(B is not None)

    def run(first: int, last: int) -> None:
        equalities = None if B is None else (B, np.empty((rows, rows)))
        memory = (*allocate(size, size + 2 * rows + 2), np.empty(rows + 1, np.int64))
        kernel(first, last, (A, x, g), equalities, outputs, memory, (settings.simplex, settings.dependent))

    parallel_for(run, count, grain=1 + 80_000 // (size * size + 16))
    return outputs
