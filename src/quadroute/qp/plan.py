"""The one place that picks methods. Each proposes answers and certifies them; the next takes what is left.

`Solution.method` gives the name of the last that ran. n is the number of variables.

    On a GPU with QUADROUTE_TRITON=1: a dense `solve` with n <= 256 and no B              triton
    A wide Z, with no ridge and no B                                                      wide
    Then, if A may be factored. That is method="direct", or by default a dense matrix with n <= 4,096 or a
    sparse one with n <= 1,024, and no preconditioner of the caller's:
        a dense matrix with n <= 256, no start, and a B of groups                         groups
        n <= 1,024, or a Z with more columns than rows and no ridge                       active_set
        otherwise: first, if there are over 4 problems, those with small supports         active_set
                   then, for any number of problems                                       block_pivots
                   and on singular faces                                                  active_set
        what has not met `tol`                                                            descent
        a float32 A that seems to have no minimum                                         cg, descent
    If A may not be factored:                                                             cg
        by default, a sparse Z with n <= 4,096 that needs over 500 products               as if factored
        what has not met `tol`                                                            descent
    For `nnls`, where Z'Z cannot prove that the misfit is the least (`certificate.is_sure`):
        after CG with n > 512, unless Z is wide: again, to four more digits               cg, descent
        on the same face, against Z                                                       refinement
        if Z has at most 2**26 entries; this also takes what has not met `tol`            qr

B is the caller's own, and simplex=True alone does not count as one. A B of groups has a single 1 in each
column, and at most 16 variables to a row on average. A wide Z is dense and on the CPU, with at most
min(n / 4, 1,024) rows, and n**2 of at least 500,000 for each problem that shares it. `max_pivots` rules out
`wide` and `groups`, and method="cg" rules out `wide`. The method `cg` is `iterative/active_set_cg.py`; the
file `cg.py` is plain linear CG, which the solver does not use.

What is left after that is "inaccurate". With B, every method but `groups` and `refinement` first gets a
feasible start. To add a method, write a function from a `Problem` to an `Outcome`, give its name a place in
`outcome.METHODS`, and yield it from `_methods`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from quadroute.qp.certificate import CHECKED_SIZE
from quadroute.qp.direct.active_set import solve_by_active_set
from quadroute.qp.direct.block_pivots import solve_by_block_pivots
from quadroute.qp.direct.feasibility import feasible_points, row_errors
from quadroute.qp.direct.group_batches import has_groups, solve_by_groups
from quadroute.qp.direct.kernel.adjoint import adjoint_batch
from quadroute.qp.direct.normal_equations import normal_equations
from quadroute.qp.direct.qr import solve_by_qr
from quadroute.qp.direct.wide import solve_wide
from quadroute.qp.iterative.active_set_cg import solve_by_cg
from quadroute.qp.iterative.descent import descend_by_cg, descend_by_cholesky
from quadroute.qp.iterative.preconditioners import user_inverse
from quadroute.qp.iterative.refinement import refine
from quadroute.qp.outcome import METHODS, Outcome, record, to_tensors
from quadroute.qp.problem.arguments import Arguments
from quadroute.qp.problem.faces import CholeskyFaces, ConjugateFaces, solve_on_face
from quadroute.qp.problem.matrices import (
    CPU,
    DenseMatrix,
    Operator,
    SciPySparse,
    as_array,
    as_tensor,
    take_stack,
)
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.problem.redundancy import without_redundant_rows
from quadroute.qp.problem.settings import Settings
from quadroute.qp.status import DOUBTFUL, INACCURATE, OPTIMAL, STALLED, UNBOUNDED, raise_on_failure
from quadroute.runtime.operators import uses_triton

# Up to these sizes a factorisation costs about as much as an easy CG run, and does not mind conditioning.
_FACTORED_DENSE, _FACTORED_SPARSE, _EASY_PRODUCTS = 4_096, 1_024, 500
# The kernel frees one variable at a time, at the speed of the cache. LAPACK wins on larger supports.
LARGE_SIZE, _LARGE_SUPPORT, _FEW_PROBLEMS = 1025, 384, 4
_TRITON_SIZE, _GROUPS_SIZE, _GROUP_MEMBERS, _QR_ENTRIES = 256, 256, 16, 2**26
# One wide problem takes about as long as forming and loading `WIDE_ENTRIES` entries of Z'Z.
_WIDE_RATIO, _WIDE_ROWS, WIDE_ENTRIES = 4, 1024, 500_000
# A batch is solved in parts whose vectors stay in cache, and whose copied matrices stay small.
_CPU_NUMBERS, _GPU_NUMBERS, _MIN_PART, _COPIED_ENTRIES = 2**17, 2**24, 32, 2**24
# About what CG spends on one adjoint. Forming A takes one product for each variable.
_ADJOINT_PRODUCTS = 8


class Method(NamedTuple):
    name: str
    solve: Callable[[Problem], Outcome[np.ndarray]]
    at_once: int = 2**62  # problems
    takes: tuple[int, ...] = (STALLED,)
    start: Literal["given", "last", "none"] = "given"  # the caller's, or the last method's point


def _methods(problem: Problem, arguments: Arguments, factors: bool) -> Iterator[Method]:
    size, settings, matrix = problem.hessian.size, problem.settings, problem.hessian.matrix
    if is_wide := _is_wide(problem):
        yield Method("wide", solve_wide, at_once=1)
    if factors:
        yield from _direct_methods(problem)
        if settings.coarse and not settings.gram:
            # Rounding a singular A to float32 can open a false ray. CG stops at `tol`, before it follows one.
            yield from _cg_methods(problem, arguments, settings.tol, UNBOUNDED)
    else:
        yield from _cg_methods(problem, arguments, settings.tol, STALLED)
        if settings.gram and size > CHECKED_SIZE and not is_wide:
            yield from _cg_methods(problem, arguments, max(1e-4 * settings.tol, 1e-14), DOUBTFUL)
    if not settings.gram:
        return
    refinement = partial(refine, solve_on_support=partial(_solve_on_support, factors=factors))
    at_once = max(_MIN_PART, 8 * _CPU_NUMBERS // sum(matrix.shape))
    yield Method("refinement", refinement, at_once, takes=(DOUBTFUL,), start="last")
    if (matrix.shape[0] + size * bool(settings.ridge)) * size <= _QR_ENTRIES:
        yield Method("qr", solve_by_qr, at_once=1, takes=(DOUBTFUL, STALLED), start="last")


def _direct_methods(problem: Problem) -> Iterator[Method]:
    (count, size, rows), settings, matrix = problem.shape, problem.settings, problem.hessian.matrix
    is_plain = problem.start is None and settings.max_pivots is None and isinstance(matrix, DenseMatrix)
    is_small = size <= min(_GROUPS_SIZE, _GROUP_MEMBERS * rows)
    if problem.B is not None and is_plain and is_small and has_groups(problem.B):
        yield Method("groups", solve_by_groups)
    # A wide Z has singular faces, which block pivots cannot cross.
    is_large = size >= LARGE_SIZE and (matrix.shape[0] >= size or settings.ridge > 0)
    if is_large:
        if count > _FEW_PROBLEMS:
            yield Method("active_set", partial(solve_by_active_set, max_support=_LARGE_SUPPORT))
        yield Method("block_pivots", solve_by_block_pivots, at_once=1)
    yield Method("active_set", solve_by_active_set)
    yield Method("descent", descend_by_cholesky, at_once=1, start="last")
    if problem.start is not None and not settings.gram:
        # A start that is far too large looks like a ray.
        yield Method("descent", descend_by_cholesky, at_once=1, takes=(STALLED, UNBOUNDED), start="none")


def _cg_methods(problem: Problem, arguments: Arguments, aim: float, takes: int) -> Iterator[Method]:
    settings, matrix = problem.settings, problem.hessian.matrix
    size, device = problem.hessian.size, matrix.device
    inverse = user_inverse(settings.preconditioner, size, arguments.vector, device)
    at_once = max(_MIN_PART, (_CPU_NUMBERS if device == CPU else _GPU_NUMBERS) // size)
    is_sparse_fit = settings.gram and isinstance(matrix, SciPySparse) and device == CPU
    may_give_up = is_sparse_fit and settings.method == "auto" and size <= _FACTORED_DENSE and not inverse
    run = partial(solve_by_cg, inverse=inverse, aim=aim, budget=_EASY_PRODUCTS if may_give_up else np.inf)
    yield Method("cg", run, at_once, (takes,), start="last" if takes == DOUBTFUL else "given")
    if may_give_up:
        yield from _direct_methods(problem)
        return
    descend = partial(descend_by_cg, inverse=inverse, aim=aim)
    yield Method("descent", descend, at_once=1, start="last")
    if takes != DOUBTFUL:
        # On singular faces CG can drift to a huge x, which then looks like a ray or cannot be refined.
        yield Method("descent", descend, at_once=1, takes=(STALLED, UNBOUNDED), start="none")
        yield Method("descent", partial(descend, exact=True), at_once=1, start="none")


def _may_factor(arguments: Arguments, settings: Settings) -> bool:
    if settings.method != "auto":
        return settings.method == "direct"
    if not isinstance(settings.preconditioner, str):
        return False
    size = arguments.matrix.shape[-1]
    if arguments.is_dense:
        return size <= _FACTORED_DENSE
    return size <= _FACTORED_SPARSE and not isinstance(arguments.matrix, Operator | LinearOperator)


def _is_wide(problem: Problem) -> bool:
    settings, matrix = problem.settings, problem.hessian.matrix
    (height, size), count = matrix.shape, len(problem.vector)
    if not (settings.gram and 0 < height <= min(size // _WIDE_RATIO, _WIDE_ROWS)):
        return False
    is_plain = not settings.ridge and problem.B is None and settings.max_pivots is None
    pays = isinstance(matrix, DenseMatrix) and size**2 * matrix.count >= WIDE_ENTRIES * count
    return is_plain and pays and settings.method != "cg" and matrix.device == CPU


def _fits_triton(arguments: Arguments, settings: Settings) -> bool:
    is_small = arguments.is_dense and len(arguments.vector) > 0 and arguments.matrix.shape[-1] <= _TRITON_SIZE
    is_plain = arguments.B is None and not settings.gram and _may_factor(arguments, settings)
    return uses_triton(arguments.vector.device) and is_small and is_plain


def solve_arrays(arguments: Arguments, settings: Settings) -> Outcome[np.ndarray]:
    """Solve a flat batch of arrays or tensors. x and the multipliers get the caller's dtype."""
    factors = _may_factor(arguments, settings)
    problem = Problem.of(arguments, settings, factors=factors)
    if not len(problem.vector):
        outcome = problem.unsolved()
    elif (relaxed := without_redundant_rows(problem)) is problem:
        outcome = _try_in_turn(problem, _methods(problem, arguments, factors))
    else:
        outcome = _try_in_turn(relaxed, _methods(relaxed, arguments, factors))
        # An answer found without some rows stands if it meets them too. Otherwise they do count.
        assert problem.B is not None and problem.c is not None
        errors = row_errors(problem.B, problem.c, outcome.x)
        np.fmax(outcome.residual, errors, out=outcome.residual)
        outcome.status[~(errors <= settings.tol) | (outcome.status == UNBOUNDED)] = STALLED
        outcome = _try_in_turn(problem, _methods(problem, arguments, factors), outcome)
    if settings.single:
        outcome = _in_float32(outcome)
    if not settings.gram:
        outcome.misfit.fill(0.0)
    elif len(unknown := np.flatnonzero(np.isnan(outcome.misfit))):
        for part in _parts(problem, unknown, max(_MIN_PART, _CPU_NUMBERS // max(problem.vector.shape[1], 1))):
            outcome.misfit[part] = problem.take(part).misfit(outcome.x[part])
    if settings.check:
        raise_on_failure(outcome.status, outcome.residual, settings.tol)
    return outcome


def solve_on_tensors(arguments: Arguments, settings: Settings) -> Outcome[Tensor]:
    """With `check`, which waits for the device in any case, the CPU takes what Triton's kernel has left."""
    A, b = arguments[:2]
    if not _fits_triton(arguments, settings):
        return to_tensors(solve_arrays(arguments, settings), b)
    # Triton is installed with GPU builds of torch only.
    from quadroute.qp.direct.gpu.launch import solve_on_device

    outcome = solve_on_device(A, b, settings)
    if settings.check and len(left := outcome.status.nonzero()[:, 0]):
        rest = solve_arrays(Arguments(take_stack(A, left, len(b)), b[left]), settings._replace(check=False))
        record(outcome, left, to_tensors(rest, b))
        raise_on_failure(outcome.status.numpy(force=True), outcome.residual, settings.tol)
    return outcome


def _try_in_turn(
    problem: Problem, methods: Iterator[Method], outcome: Outcome[np.ndarray] | None = None
) -> Outcome[np.ndarray]:
    for method in methods:
        if outcome is None and len(problem.vector) <= method.at_once:
            outcome = _attempt(method, problem)
        else:
            outcome = problem.unsolved() if outcome is None else outcome
            left = np.flatnonzero(np.isin(outcome.status, method.takes))
            for part in _parts(problem, left, method.at_once):
                rest = problem.take(part)
                if (limit := problem.settings.max_pivots) is not None:
                    budget = max(0, limit - int(outcome.pivots[part].max()))
                    rest = rest._replace(settings=rest.settings._replace(max_pivots=budget))
                if method.start != "given":
                    rest = rest._replace(start=outcome.x[part] if method.start == "last" else None)
                record(outcome, part, _attempt(method, rest))
        if not np.count_nonzero(outcome.status):
            break
    assert outcome is not None
    return outcome


def _parts(problem: Problem, problems: np.ndarray, at_once: int) -> list[np.ndarray]:
    matrix = problem.hessian.matrix
    if matrix.count > 1:
        at_once = min(at_once, 1 + _COPIED_ENTRIES // max(matrix.shape[0] * matrix.shape[1], 1))
    return [problems[first : first + at_once] for first in range(0, len(problems), at_once)]


def _attempt(method: Method, problem: Problem) -> Outcome[np.ndarray]:
    if problem.B is None or method.name in ("groups", "refinement"):
        outcome = method.solve(problem)
    else:
        start, status = feasible_points(problem)
        outcome = problem.unsolved(status)
        if len(feasible := np.flatnonzero(status == OPTIMAL)):
            record(outcome, feasible, method.solve(problem._replace(start=start).take(feasible)))
    outcome.method.fill(METHODS.index(method.name))
    return outcome


@np.errstate(over="ignore")
def _in_float32(outcome: Outcome[np.ndarray]) -> Outcome[np.ndarray]:
    x = outcome.x.astype(np.float32)
    if np.isinf(x).any():
        outcome.status[np.isinf(x).any(1) & (outcome.status == OPTIMAL)] = INACCURATE
    return outcome._replace(x=x, multipliers=outcome.multipliers.astype(np.float32))


def solve_adjoint(arguments: Arguments, settings: Settings, x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The system behind every gradient: u and w as from `_solve_on_support`, with w for the rows of B."""
    rows = 0 if arguments.B is None else arguments.B.shape[1]
    if not len(x):
        return torch.zeros_like(x), x.new_zeros(0, rows)
    if _fits_triton(arguments, settings):
        from quadroute.qp.direct.gpu.launch import adjoint_on_device

        return adjoint_on_device(arguments.matrix, settings, x, g), x.new_zeros(len(x), 0)
    factors = _may_factor(arguments, settings)
    problem = without_redundant_rows(Problem.of(arguments, settings, factors=factors))
    u, w = _solve_on_support(problem, as_array(x), as_array(g), factors)
    return torch.from_numpy(u).to(x.dtype).to(x.device), torch.tensor(w[:, :rows], dtype=x.dtype).to(x.device)


def _solve_on_support(
    problem: Problem, x: np.ndarray, g: np.ndarray, factors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """u and w with A u + B'w = g and B u = 0 on the support of x: by the kernel, Cholesky or CG."""
    (count, size, rows), matrix = problem.shape, problem.hessian.matrix
    factors = factors or (problem.hessian.formed is not None and matrix.device == CPU)
    is_cheap_to_form = factors or isinstance(matrix, DenseMatrix) or size <= _ADJOINT_PRODUCTS * count
    if size <= CHECKED_SIZE and is_cheap_to_form:
        return adjoint_batch(problem, normal_equations(problem).A, x, g)
    u, w, is_wide = np.zeros((count, size)), np.zeros((count, rows)), _is_wide(problem)
    for p in np.flatnonzero((x > 0).any(1)):
        one, support = problem.take(np.array([p])), np.flatnonzero(x[p] > 0)
        if is_wide:
            one = one.on_columns(one.hessian.matrix.entries(), support)
            A = normal_equations(one).A
            u[p, support], w[p] = adjoint_batch(one, A, x[p, support][None], g[p, support][None])
            continue
        quadratic = Quadratic.of(one)
        faces = CholeskyFaces(quadratic, one.hessian.formed) if factors else ConjugateFaces(quadratic)
        point, slopes = (as_tensor(rows[p : p + 1], matrix.device) for rows in (x, g))
        u[p], w[p] = map(as_array, solve_on_face(faces, point > 0, slopes))
    return u, w
