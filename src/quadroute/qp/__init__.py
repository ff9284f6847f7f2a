"""Nonnegative and simplex-constrained quadratic programs, solved exactly and certified."""

from quadroute.qp.calls import nnls, solve
from quadroute.qp.matrices import Operator
from quadroute.qp.solution import Solution
from quadroute.qp.status import InfeasibleError, SolveError

__all__ = ["InfeasibleError", "Operator", "Solution", "SolveError", "nnls", "solve"]
