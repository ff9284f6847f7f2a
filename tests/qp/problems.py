"""Seeded problems whose optimum is planted, and checks that share no code with the solver."""

from dataclasses import dataclass

import numpy as np

import quadroute as qr


@dataclass(frozen=True)
class Case:
    Z: np.ndarray
    b: np.ndarray
    x: np.ndarray
    options: dict
    y: np.ndarray | None = None

    @property
    def A(self):
        return self.Z.T @ self.Z

    def solve(self, **options):
        if self.y is None:
            return qr.solve(self.A, self.b, **self.options, **options)
        return qr.nnls(self.Z, self.y, **self.options, **options)

    def solve_in_float32(self, **options):
        rounded = {
            name: value if name == "simplex" else np.float32(value) for name, value in self.options.items()
        }
        call, pair = (qr.solve, (self.A, self.b)) if self.y is None else (qr.nnls, (self.Z, self.y))
        return call(*map(np.float32, pair), **rounded, **options)

    def objective(self, x):
        x = x.astype(np.longdouble)
        return 0.5 * np.square(self.Z @ x).sum() - self.b @ x

    def gap(self, x, unit=1e-15):
        """The objective's distance from the planted one, over the larger of its two terms."""
        terms = max(0.5 * np.square(self.Z @ self.x).sum(), abs(self.b @ self.x))
        error = float(abs(self.objective(x) - self.objective(self.x)))
        # Rounding A and b to their dtype moves the objective by this much.
        noise = 2 * unit * np.square(np.linalg.norm(self.Z, axis=0) * np.maximum(x, self.x)).sum()
        if self.y is not None:
            noise += unit * np.linalg.norm(self.y) * np.linalg.norm(self.Z, axis=0) @ np.abs(x - self.x)
        return max(error - noise, 0.0) / max(terms, 1e-300)


def factor(rng, rows, size, condition):
    """A Z whose Gram matrix has log-spaced eigenvalues from 1 down to 1 / condition."""
    rank = min(rows, size)
    left, right = (np.linalg.qr(rng.normal(size=(n, rank)))[0] for n in (rows, size))
    return left * np.geomspace(1, condition**-0.5, rank) @ right.T


def plant(rng, Z, support, kind="simplex", *, ties=0.0, units=None):
    """Choose x and its multipliers first, and then the b that makes them optimal."""
    size, scale = Z.shape[1], np.linalg.norm(Z, axis=0)
    x = np.zeros(size)
    x[rng.permutation(size)[:support]] = rng.uniform(0.2, 1, support)
    x = x / x.sum() if kind == "simplex" else x / (1 if units is None else units)
    level = np.linalg.norm(Z @ x) or 1.0
    slack = level * scale * rng.uniform(0.01, 0.3, size) * (x == 0) * (rng.random(size) >= ties)
    b, options = Z.T @ (Z @ x) - slack, {}
    if kind == "simplex":
        b, options = b + rng.normal() * level * np.median(scale) * 0.3, {"simplex": True}
    elif kind == "general":
        B = _rows(rng, size) * (1 if units is None else units)
        b = (
            b
            + B.T @ rng.normal(size=len(B)) * level * np.median(scale / (1 if units is None else units)) * 0.3
        )
        B = B * 10.0 ** rng.integers(-4, 5, (len(B), 1))
        options = {"B": B, "c": B @ x}
    return Case(Z, b, x, options)


def _rows(rng, size):
    """Real or small whole entries, which make faces lose rank; sometimes a redundant row."""
    count = rng.integers(1, 5)
    B = rng.normal(size=(count, size)) if rng.random() < 0.5 else rng.integers(-1, 3, (count, size)) * 1.0
    return np.vstack([B, B[0] + B[-1]]) if rng.random() < 0.3 else B


def planted(seed, size, support, kind="simplex", condition=100.0):
    rng = np.random.default_rng(seed)
    return plant(rng, factor(rng, size, size, condition), support, kind)


def hostile(seed, sizes=(2, 3, 5, 8, 12, 20, 33)):
    """Condition to 1e10, scales from 1e-8 to 1e8, ties, duplicate columns, and wide Z."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice(sizes))
    rows = int(rng.integers(1, size)) if rng.random() < 0.3 else size + int(rng.integers(0, 10))
    Z = factor(rng, rows, size, 10 ** rng.uniform(0, 10))
    if rng.random() < 0.15:
        Z = rng.integers(-2, 3, Z.shape) * 1.0
        Z[0, 0] = 1.0
    if rng.random() < 0.25:
        Z[:, rng.integers(1, size, size // 3 + 1)] = Z[:, rng.integers(0, size, size // 3 + 1)]
    units = 10 ** (rng.uniform(-1, 1, size) * rng.choice([0, 0, 2, 8]))
    Z = Z * units * 10 ** rng.uniform(-8, 8)
    kind = ("bounds", "simplex", "general")[seed % 3]
    case = plant(rng, Z, int(rng.integers(1, size + 1)), kind, ties=rng.choice([0, 0.5, 1]), units=units)
    if seed % 2 and rows >= size:
        # A y exists for this b only if Z has full column rank.
        lengths = np.linalg.norm(Z, axis=0) + 1e-300
        if np.linalg.cond(Z / lengths) < 1e5:
            y = np.linalg.lstsq((Z / lengths).T, case.b / lengths)[0]
            return Case(Z, Z.T @ y, case.x, case.options, y)
    return case


def fault(case, x):
    """What is wrong with an x that claims to be optimal, or None."""
    unit, total, rows, gap = (
        (1e-7, 1e-6, 1e-5, 1e-5) if x.dtype == np.float32 else (1e-15, 1e-14, 1e-10, 1e-9)
    )
    x = np.float64(x)
    if not (x >= 0).all():
        return "negative"
    B, c = case.options.get("B"), case.options.get("c")
    if case.options.get("simplex") and abs(x.sum() - 1) > total:
        return "off the simplex"
    if B is not None and (np.abs(B @ x - c) > rows * np.maximum(np.abs(B) @ x, np.abs(c))).any():
        return "off Bx = c"
    return f"gap {case.gap(x, unit):.1e}" if not case.gap(x, unit) <= gap else None
