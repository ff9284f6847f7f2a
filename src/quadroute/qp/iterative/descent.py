"""The method that finishes what the fast ones cannot: feasible descent from face to face, for one problem.

It needs no more than a semidefinite A, and takes any B. The objective falls from one face's minimum to the
next, so no face comes back. Where B loses rank and a step would have length zero, Bland's least-index rule
exchanges basic variables until it finds a step of positive length or multipliers that prove optimality.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from quadroute.qp import certificate
from quadroute.qp.iterative.preconditioners import Inverse
from quadroute.qp.outcome import Outcome
from quadroute.qp.precision import FLAT
from quadroute.qp.problem.basis import choose_basis
from quadroute.qp.problem.faces import CholeskyFaces, ConjugateFaces, Faces, loose_variables
from quadroute.qp.problem.problem import Problem
from quadroute.qp.problem.quadratic import Quadratic
from quadroute.qp.status import NOT_CONVEX, NOT_FINITE, PIVOT_LIMIT, STALLED, UNBOUNDED

# In floating point, Newton's step needs repeating, and the objective's last gains are lost to rounding.
_REFINEMENTS, _STALLS = 3, 30


@dataclass
class _Progress:
    """Counts the steps since the error last halved or the objective last fell."""

    error: float = torch.inf
    value: float = torch.inf
    count: int = 0

    def stalls(self, error: float, value: float = torch.inf) -> int:
        halved = error < self.error / 2
        self.count = 0 if halved or value < self.value else self.count + 1
        self.error, self.value = error if halved else self.error, min(value, self.value)
        return self.count


def descend_by_cholesky(problem: Problem) -> Outcome[np.ndarray]:
    quadratic = Quadratic.of(problem)
    if quadratic.fault:
        return problem.unsolved(int(quadratic.fault))
    return Descent(CholeskyFaces(quadratic, problem.hessian.formed), quadratic.start).run()


def descend_by_cg(
    problem: Problem, inverse: Inverse, aim: float, *, exact: bool = False
) -> Outcome[np.ndarray]:
    """Unless `exact`, faces are left early."""
    quadratic = Quadratic.of(problem)
    return Descent(ConjugateFaces(quadratic, inverse, exact=exact), quadratic.start, aim / 2).run()


@dataclass
class Descent:
    faces: Faces
    x: Tensor  # it meets Bx = c, but for a simplex's sum, which is made up
    aim: float = 1e-13
    pivots: int = 0
    products: int = 0

    def run(self) -> Outcome[np.ndarray]:
        self.problem = self.faces.problem
        self.aim = min(self.aim, self.problem.settings.tol)
        if self.problem.settings.simplex:
            self.x = self.x / self.x.sum().clamp(min=1.0)
        status = self._descend()
        x = certificate.settle(self.problem, self.x)
        if not torch.equal(x, self.x):
            self.gradient = self._gradient(x)
        v = self.basis.finest_multipliers(self.problem, self.gradient)
        evidence = (x, self.gradient, v, self.faces.least_pivot)
        outcome = certificate.conclude(self.problem, *evidence)
        if outcome.status == STALLED and not self.problem.settings.gram:
            outcome = certificate.conclude(self._with_measured_terms(x), *evidence)
        if outcome.status == STALLED or status > PIVOT_LIMIT:
            outcome.status[0] = status
        outcome.pivots[0], outcome.matvecs[0] = self.pivots, self.products + self.faces.products
        return outcome

    def _with_measured_terms(self, x: Tensor) -> Quadratic:
        """Where b and x are both near zero, the terms of Ax may yet be large. Random signs uncover them."""
        self.products += 1
        terms = self.problem.hessian.times(x * self.problem.hessian.noise(1)).abs() / self.problem.scale
        return replace(self.problem, own=self.problem.own.maximum(terms))

    def _descend(self) -> int:
        """Returns why it stopped. STALLED means only that it can do no more; the certificate decides."""
        progress, refinement = _Progress(), _Progress()
        while True:
            self._restore()
            if not self.gradient.isfinite().all():
                return NOT_FINITE if self.x.isfinite().all() else STALLED
            if certificate.is_ray(self.problem, self.x, self.gradient):
                return UNBOUNDED
            support, errors = self.x > 0, self._violations()
            inside, outside = float((errors * support).max()), float((errors * ~support).max())
            step = None if refinement.stalls(inside) >= _REFINEMENTS else self._newton_step(inside, outside)
            if step is None:
                value = float(certificate.objective(self.problem, self.x, self.gradient))
                if progress.stalls(max(inside, outside), value) > _STALLS:
                    return STALLED
                step = self._leave_face(max(self.aim, min(inside, self.problem.settings.tol)))
            if step is None:
                return STALLED
            limit = self.problem.settings.pivot_limit(self.problem.hessian.size)
            if self.pivots >= limit and (outside > self.aim or ((self.x + step) < 0).any()):
                return PIVOT_LIMIT
            if verdict := self._search(step):
                return verdict
            if not torch.equal(self.x > 0, support):
                self.pivots, refinement = self.pivots + 1, _Progress()

    def _newton_step(self, inside: float, outside: float) -> Tensor | None:
        """A step toward the face's minimum, or None if that is near enough."""
        loose, enough = loose_variables(self.basis, self.x > 0), max(self.aim, self.faces.roughness * outside)
        if not len(loose) or inside <= enough:
            return None
        accuracy = max(0.1 * enough / max(inside, enough), 1e-14)
        return self.faces.newton(self.basis, loose, self.gradient, accuracy, self.x)

    def _gradient(self, x: Tensor) -> Tensor:
        self.products += 1
        return self.problem.gradient(x)

    def _restore(self) -> None:
        self.basis = choose_basis(self.problem, self.x)
        self.x = self.basis.restore(self.problem, self.x).clamp_(min=0)
        self.gradient = self._gradient(self.x)

    def _violations(self) -> Tensor:
        v = self.basis.multipliers(self.gradient)
        return certificate.violations(self.problem, self.x, self.gradient, v, strict=True)

    def _leave_face(self, threshold: float) -> Tensor | None:
        """A downhill step that frees bound variables, or None if there is none."""
        for _ in range(self.problem.settings.pivot_limit(self.problem.hessian.size) + 1):
            wanted = (self._violations() > threshold) & (self.x == 0)
            wanted[:, self.basis.basics] = False
            if not wanted.any():
                return None
            at_zero = self.x[0, self.basis.basics] == 0
            blocks = (self.basis.rows > 0) & at_zero[:, None]
            open_ = wanted & ~blocks.any(0)
            if open_.any():
                return self._steepest_step(open_)
            entering = int(wanted[0].nonzero()[0])
            leaving = torch.where(blocks[:, entering], self.basis.basics, self.problem.hessian.size).argmin()
            self.basis = self.basis.exchange(int(leaving), entering)
            self.pivots += 1
        return None

    def _steepest_step(self, wanted: Tensor) -> Tensor:
        """The support grows by a quarter at most, which is quick but seldom far into a singular face."""
        slopes = (-self.basis.reduce(self.gradient) / self.problem.scale).clamp_(min=0) * wanted
        steepest = slopes.topk(min(1 + int(self.x.count_nonzero()) // 4, slopes.shape[1]))
        step = torch.zeros_like(slopes).scatter_(1, steepest.indices, steepest.values)
        return self.basis.complete(step / self.problem.scale)

    def _search(self, step: Tensor) -> int | None:
        """Go to the lowest feasible point along `step`, or past it if that is lower; or say why not."""
        self.products += 1
        slope = float((self.basis.reduce(self.gradient) * step).sum())
        curvature = float((self.problem.hessian.times(step) * step).sum())
        squared = float((step * self.problem.scale).square().sum())
        if curvature < -self.problem.slack * squared:
            return NOT_CONVEX
        if not (slope < 0 and squared > 0):
            return None
        if curvature <= FLAT / 100 * squared and self._is_endless(step):
            return UNBOUNDED
        length = -slope / max(curvature, FLAT / 100 * squared)
        breaks = torch.where(step < 0, -self.x / step, torch.inf)
        passed = breaks[breaks <= length].sort().values
        length = float(passed[0]) if len(passed) else length
        x = (self.x + length * step).clamp_(min=0).masked_fill_(breaks <= length * (1 + 1e-14), 0.0)
        gain = length * (slope + 0.5 * length * max(curvature, 0.0))
        self.x = self._bend(step, passed, gain, x)
        return None

    def _is_endless(self, step: Tensor) -> bool:
        """Whether a step with no curvature meets no bound and gains by more than the tolerance."""
        b, settings = self.problem.b, self.problem.settings
        gains = (b * step).sum() > settings.tol * (b.abs() * step).sum()
        return not settings.gram and bool(gains and (step >= 0).all())

    def _bend(self, step: Tensor, passed: Tensor, gain: float, straight: Tensor) -> Tensor:
        """Try stopping at a later bound, with the variables before it held at zero, to drop many at once."""
        count = len(passed)
        while count > 2:
            change = self.basis.complete((float(passed[count - 1]) * (1 + 1e-14) * step).maximum(-self.x))
            if (self.x + change >= 0).all():
                self.products += 1
                average = self.basis.reduce(self.gradient) + 0.5 * self.problem.hessian.times(change)
                if float((average * change).sum()) < gain:
                    return self.x + change
            count //= 3
        return straight
