"""The kernel's copy of the certificate in `quadroute.qp.certificate`."""

import numpy as np

from quadroute.qp.kernel.vectors import (
    LANES,
    absolute,
    if_less,
    largest,
    load,
    maximum,
    spread,
    step,
    store,
    to_single,
    total,
)
from quadroute.qp.kernel.workspace import Workspace, combine
from quadroute.qp.precision import DOUBLE_FLOOR, FLAT, SINGLE_FLOOR


@step
def settle(w: Workspace, simplex: bool, single: bool) -> float:
    """Write the answer as the caller will get it, and make x equal it. Returns the largest entry of x."""
    mass, size = spread(0.0), spread(0.0)
    for i in range(0, w.width, LANES):
        mass = mass + load(w.x, i) * load(w.unit, i)
    divisor = total(mass) if simplex else 1.0
    for i in range(0, w.width, LANES):
        answer = load(w.x, i) * load(w.unit, i) / divisor
        answer = to_single(answer) if single else answer
        store(w.answer, i, answer)
        store(w.x, i, answer * load(w.scale, i))
        size = maximum(load(w.x, i), size)
    return largest(size)


@step
def refresh_gradient(w: Workspace) -> int:
    """Compute Ax - b from the matrix, free of the tableau's rounding. Returns the support's size."""
    count = 0
    for i in range(w.size):
        w.offsets[count], w.factors[count] = i * w.stride, w.x[i]
        count += w.x[i] != 0
    combine(w.product, w.zeros, w.matrix, w.offsets, w.factors, count, w.width)
    for i in range(0, w.width, LANES):
        store(w.gradient, i, load(w.product, i) - load(w.linear, i))
        store(w.other, i, 0.0)
    return count


@step
def measure(w: Workspace, size: float, simplex: bool, single: bool) -> tuple[float, float]:
    """The objective and the residual. `other` holds the sizes of the terms of B'v."""
    products, curvatures, gains, squares = spread(0.0), spread(0.0), spread(0.0), spread(0.0)
    for i in range(0, w.width, LANES):
        x, product = load(w.x, i), load(w.product, i)
        products = maximum(absolute(product), products)
        curvatures, gains, squares = curvatures + x * product, gains + x * load(w.linear, i), squares + x * x
    curvature, gain = total(curvatures), total(gains)
    objective = 0.5 * curvature - gain
    if not np.isfinite(objective) or (not simplex and gain > 0 and curvature <= FLAT * total(squares)):
        return objective, np.inf
    shared = max(largest(products), size * (SINGLE_FLOOR if single else DOUBLE_FLOOR), 1e-300)
    worst = spread(0.0)
    for i in range(0, w.width, LANES):
        gradient = load(w.gradient, i)
        violation = if_less(0.0, load(w.x, i), absolute(gradient), 0.0 - gradient)
        ratio = violation / maximum(maximum(absolute(load(w.linear, i)), load(w.other, i)), shared)
        ratio = if_less(ratio, np.inf, ratio, np.inf)
        worst = maximum(if_less(load(w.margin, i), np.inf, ratio, 0.0), worst)
    return objective, largest(worst)
