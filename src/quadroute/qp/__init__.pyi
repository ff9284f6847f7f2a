from .api import nnls, solve
from .problem.matrices import Operator
from .solution import Solution
from .status import InfeasibleError, SolveError

__all__ = ["InfeasibleError", "Operator", "Solution", "SolveError", "nnls", "solve"]
