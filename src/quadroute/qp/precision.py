"""The thresholds that every method shares. Sizes are in variables scaled to a unit diagonal."""

from typing import NamedTuple

EPSILON, SINGLE_EPSILON = 2.0**-52, 2.0**-23
# The inverse of a smaller diagonal entry, before scaling, is close to overflow.
LEAST_SQUARE = 1e-300


class Precision(NamedTuple):
    """The thresholds that follow the input's dtype. The work itself is in float64."""

    tol: float
    rounding: float  # a misfit may exceed the least by this share of |y| + |x|
    floor: float  # Ax counts as at least this share of x's largest entry, whose rounding alone moves it
    reach: float  # no variable is measured against more than this many times its own terms
    slack: float  # rounding gives a singular A negative eigenvalues of up to this much for each variable
    dependent: float  # elimination has cancelled an entry of B that is this share of the terms that made it
    cancelled: float  # the same for a basic variable, which is then zero


DOUBLE = Precision(
    1e-10, rounding=3e-15, floor=1e-3, reach=1e3, slack=1e-13, dependent=1e-11, cancelled=2e-15
)
SINGLE = Precision(1e-5, rounding=2e-8, floor=1e-1, reach=1e2, slack=5e-7, dependent=3e-7, cancelled=1e-7)

# `floor` is for accepting an answer. A method that can still improve x goes on to this one.
STRICT_FLOOR = 3e-5
# A variable's own terms count as at least this share of the largest, so a decaying tail ends somewhere.
LEAST_SHARE = 1e-20

# The objective gives |Zx - y| to ten digits down to the first share of |y| + |x|, and to two at the second.
KNOWN_MISFIT, VISIBLE_MISFIT = 1e-3, 1e-7

# A direction with less curvature than this, for its squared length, is in the null space.
FLAT = 5e-14

# The margin rule: CG stops early once wrong signs are this large against what is left of its residual.
MARGIN = 0.3

# The objective depends on A's symmetric part alone, so that part is what is solved. More asymmetry than a
# float32 product or a finite-difference check leaves is taken for a mistake.
ASYMMETRY = 2e-5

# On the simplex a constant in b changes nothing. One this many times the diagonal is taken out, since
# it would round the curvature away.
LARGE_OFFSET = 16.0
