"""The kernel's copy of the certificate in `quadroute.qp.certificate`."""

import numpy as np

from quadroute.qp import certificate
from quadroute.qp.direct.kernel.vectors import (
    LANES,
    absolute,
    address,
    if_less,
    largest,
    load,
    maximum,
    minimum,
    smallest,
    spread,
    store,
    total,
)
from quadroute.qp.direct.kernel.workspace import Workspace, combine
from quadroute.qp.precision import DOUBLE, FLAT, LEAST_SHARE
from quadroute.runtime.kernels import FAST_MATH, step

_FLOOR, _REACH = DOUBLE.floor, DOUBLE.reach
_is_sure = step(certificate.is_sure)


@step
def settle(w: Workspace, simplex: bool) -> float:
    """Write the answer in the caller's units, and make x equal it. Returns the largest entry of x."""
    mass, size = spread(0.0), spread(0.0)
    for i in range(0, w.width, LANES):
        mass = mass + load(w.x, i) * load(w.unit, i)
    divisor = total(mass) if simplex else 1.0
    for i in range(0, w.width, LANES):
        answer = load(w.x, i) * load(w.unit, i) / divisor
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
def measure(w: Workspace, size: float, least: float, simplex: bool) -> tuple[float, float]:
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
    shared = max(largest(products), size * _FLOOR, 1e-300)
    worst = spread(0.0)
    for i in range(0, w.width, LANES):
        x, gradient, linear = load(w.x, i), load(w.gradient, i), absolute(load(w.linear, i))
        reach = maximum(_REACH * maximum(maximum(x, linear), least), LEAST_SHARE * shared)
        violation = if_less(0.0, x, absolute(gradient), 0.0 - gradient)
        ratio = violation / maximum(maximum(linear, load(w.other, i)), minimum(reach, shared))
        ratio = if_less(ratio, np.inf, ratio, np.inf)
        worst = maximum(if_less(load(w.margin, i), np.inf, ratio, 0.0), worst)
    return objective, largest(worst)


@step(fastmath=FAST_MATH)
def misfit_against(w: Workspace, Z: np.ndarray, y: np.ndarray) -> float:
    """|Zx - y| from Z itself."""
    count, squared = 0, 0.0
    for i in range(w.size):
        w.offsets[count] = i
        count += w.answer[i] != 0
    for row in range(len(y)):
        entries, image = address(Z, row * w.size), 0.0
        if LANES * count > w.size:
            for i in range(w.size):
                image += entries[i] * w.answer[i]
        else:
            for p in range(count):
                image += entries[w.offsets[p]] * w.answer[w.offsets[p]]
        squared += (image - y[row]) ** 2
    return np.sqrt(squared)


@step
def lengths(w: Workspace, ridge: float) -> tuple[float, float]:
    """The scaled length of x, and what the ridge adds to the squared misfit."""
    squares, penalties = spread(0.0), spread(0.0)
    for i in range(0, w.width, LANES):
        x, answer = load(w.x, i), load(w.answer, i)
        squares, penalties = squares + x * x, penalties + ridge * answer * answer
    return np.sqrt(total(squares)), total(penalties)


@step
def is_sure(w: Workspace, fit: float, size: float, rounding: float) -> bool:
    """`certificate.is_sure`, for the point that `measure` has seen."""
    error, closest = spread(0.0), spread(1e150)
    for i in range(0, w.width, LANES):
        x, gradient = load(w.x, i), if_less(load(w.margin, i), np.inf, load(w.gradient, i), 1e150)
        error = maximum(if_less(0.0, x, absolute(gradient), 0.0 - gradient), error)
        closest = minimum(if_less(0.0, x, 1e150, gradient), closest)
    return _is_sure(fit, size, largest(error), smallest(closest), 1 / w.growth[0], rounding)
