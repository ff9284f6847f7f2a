"""The thresholds that every path shares. Sizes are in variables scaled to a unit diagonal."""

EPSILON, SINGLE_EPSILON = 2.0**-52, 2.0**-23
# The inverse of a smaller diagonal entry, before scaling, is close to overflow.
LEAST_SQUARE = 1e-300

DOUBLE_TOL, SINGLE_TOL = 1e-10, 1e-5

# Where Ax cancels to almost nothing, rounding x alone moves it by eps * |x|. So the certificate never takes
# the gradient's terms to be smaller than this share of the largest entry of x.
DOUBLE_FLOOR, SINGLE_FLOOR = 1e-3, 1e-1
# That allowance is for accepting an answer. A method that can still improve x goes on to this one.
STRICT_FLOOR = 3e-5

# A direction with less curvature than this, for its squared length, is in the null space.
FLAT = 5e-14

# The margin rule: CG stops early once wrong signs are this large against what is left of its residual.
MARGIN = 0.3

# Rounding gives a singular A negative eigenvalues of up to this much for each variable.
DOUBLE_SLACK, SINGLE_SLACK = 1e-13, 5e-7

# The objective depends on A's symmetric part alone, so that part is what is solved. More asymmetry than a
# float32 product or a finite-difference check leaves is taken for a mistake.
ASYMMETRY = 2e-5

# Elimination has cancelled an entry of B that falls below this share of the terms that made it.
DOUBLE_DEPENDENT, SINGLE_DEPENDENT = 1e-11, 3e-7
# The same for a basic variable, which is then zero.
DOUBLE_CANCELLED, SINGLE_CANCELLED = 2e-15, 1e-7

# On the simplex a constant in b changes nothing. One this many times the diagonal is taken out, since
# it would round the curvature away.
LARGE_OFFSET = 16.0
