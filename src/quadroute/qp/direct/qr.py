"""The backward-stable method, for one least-squares problem: Householder QR on the support of Z itself.

Lawson and Hanson's method, which SciPy has, takes bounds alone. Equalities are brought to that form.
"""

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.outcome import Outcome
from quadroute.qp.precision import EPSILON
from quadroute.qp.problem.basis import Basis, choose_basis
from quadroute.qp.problem.faces import direction_lengths
from quadroute.qp.problem.matrices import as_array, as_tensor
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import DOUBTFUL, OPTIMAL, STALLED

_BOLD_ROUNDS, _MAX_ROUNDS = 8, 200


def lawson_hanson(Z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The x >= 0 with the least |Zx - y|, for columns of length at most about one."""
    size = np.abs(y).max(initial=0.0)
    if not (size and Z.size):
        return np.zeros(Z.shape[1])
    return size * scipy.optimize.nnls(Z, y / size, maxiter=100 * Z.shape[1] + 100)[0]


def solve_by_qr(problem: Problem) -> Outcome[np.ndarray]:
    """With B, the start must be feasible."""
    quadratic = Quadratic.of(problem)
    if quadratic.fault:
        return problem.unsolved(int(quadratic.fault))
    Z, y = problem.hessian.matrix.entries()[0], problem.vector[0]
    if ridge := problem.settings.ridge:
        Z, y = np.vstack([Z, ridge**0.5 * np.eye(Z.shape[1])]), np.pad(y, (0, Z.shape[1]))
    if problem.settings.simplex:
        x, exchanges, is_done = as_tensor(_on_simplex(Z, y)[None], quadratic.b.device), 1, True
        basis = choose_basis(quadratic, x)
    else:
        x, basis, exchanges, is_done = _by_elimination(quadratic, Z, y)
    outcome, start = _conclude(quadratic, basis, x), quadratic.start
    if outcome.status > DOUBTFUL:
        # Rounding y can hide a very short column from QR, but not from Z'Z. The start may be as close a fit.
        ours, earlier = (np.linalg.norm(Z @ as_array(point)[0] - y) for point in (x, start))
        if earlier <= ours + problem.rounding * np.linalg.norm(y):
            outcome = _conclude(quadratic, choose_basis(quadratic, start), start)
    outcome.status[0] = OPTIMAL if is_done and outcome.status <= DOUBTFUL else STALLED
    outcome.pivots[0], outcome.matvecs[0] = exchanges, 1
    return outcome


def _conclude(problem: Quadratic, basis: Basis, x: Tensor) -> Outcome[np.ndarray]:
    gradient = problem.gradient(x)
    return certificate.conclude(problem, x, gradient, basis.finest_multipliers(problem, gradient))


def _on_simplex(Z: np.ndarray, y: np.ndarray) -> np.ndarray:
    """There Zx - y = Dx for the columns' differences from y, so a level that they share costs no digits.

    The least |Dx|^2 + weight^2 (sum(x) - 1)^2 is a multiple of the answer, whatever the weight.
    """
    differences = Z - y[:, None]
    lengths = np.linalg.norm(differences, axis=0)
    if not (weight := lengths.min()):
        return np.eye(1, len(lengths), lengths.argmin())[0]
    x = lawson_hanson(np.vstack([differences / lengths, weight / lengths]), np.append(0 * y, 1.0)) / lengths
    return x / x.sum()


def _by_elimination(problem: Quadratic, Z: np.ndarray, y: np.ndarray) -> tuple[Tensor, Basis, int, bool]:
    """Each row of B gives a basic variable in terms of the others. Their own bounds are put aside.

    If the minimum then keeps the basic variables nonnegative, it is the answer. Otherwise x moves towards it
    until one reaches zero, and that one is replaced. Returns x, its basis, the rounds, and whether it ended.
    """
    x, basis, rounds, is_done = problem.start, choose_basis(problem, problem.start), 0, False
    while not is_done and rounds < _MAX_ROUNDS:
        target = _relaxed_minimum(problem, basis, Z, y)
        if rounds < _BOLD_ROUNDS and (target < 0).sum() > 1:
            # Its largest entries are likely to stay positive, and each round is a whole solve.
            basis = choose_basis(problem, target.clamp(min=0))
        else:
            x, basis, is_done = _move(problem, basis, x, target)
        rounds += 1
    return x, basis, rounds, is_done


def _relaxed_minimum(problem: Quadratic, basis: Basis, Z: np.ndarray, y: np.ndarray) -> Tensor:
    """The minimum when the basic variables may have either sign."""
    basics, everything = basis.basics.numpy(force=True), torch.arange(Z.shape[1], device=problem.b.device)
    origin = as_array(problem.c @ basis.mixing.T)[0]
    lengths = as_array(direction_lengths(problem, basis, everything))
    columns = (Z - Z[:, basics] @ as_array(basis.rows)) / lengths
    # A column that has cancelled to rounding points nowhere, and could only be followed to a huge x.
    columns[:, np.linalg.norm(columns, axis=0) <= 4 * EPSILON] = 0.0
    values = lawson_hanson(columns, y - Z[:, basics] @ origin) / lengths
    return basis.restore(problem, as_tensor(values[None], problem.b.device))


def _move(problem: Quadratic, basis: Basis, x: Tensor, target: Tensor) -> tuple[Tensor, Basis, bool]:
    """Go towards `target` while x stays feasible. Returns x, the next basis, and whether x is the minimum."""
    here, there = x[0, basis.basics], target[0, basis.basics]
    if (there >= 0).all():
        # A basic variable that is a small difference of large terms has lost digits; a better basis helps.
        terms = problem.scale[0, basis.basics] * (basis.rows.abs() @ target[0])
        better = choose_basis(problem, target)
        has_digits = (terms <= 8 * (target * problem.scale).sum()).all()
        is_sound = has_digits or torch.equal(better.basics, basis.basics)
        return target, basis if is_sound else better, bool(is_sound)
    length, row = torch.where(there < 0, here / (here - there), torch.inf).min(0)
    pushes = (basis.rows[row] * (target - x)[0]).index_fill_(0, basis.basics, -torch.inf)
    if not pushes.max() > 0:
        # Only rounding took it below zero.
        return target.clamp(min=0), basis, True
    x = x.lerp(target, length).clamp_(min=0).index_fill_(1, basis.basics[row], 0.0)
    return x, basis.exchange(int(row), int(pushes.argmax())), False
