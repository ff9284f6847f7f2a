"""Seeded least-squares problems that Z'Z cannot resolve, judged by their misfit in extended precision."""

from dataclasses import dataclass

import numpy as np
import scipy.optimize
from scipy import sparse

import quadroute as qr
from tests.qp.problems import factor


def offset(rng, rows, size):
    """Series that share a level of up to 1e9 times what tells them apart."""
    level = rng.uniform(0.5, 1, (rows, 1)) * 10 ** rng.uniform(0, 9)
    return level + rng.normal(size=(rows, size)).cumsum(0)


def ill_conditioned(rng, rows, size):
    return factor(rng, rows, size, 10 ** rng.uniform(0, 24))


def deficient(rng, rows, size):
    """Low rank, exactly or but for a speck."""
    rank = rng.integers(1, min(rows, size) + 1)
    speck = rng.choice([0, 10 ** rng.uniform(-12, -4)]) * rng.normal(size=(rows, size))
    return rng.normal(size=(rows, rank)) @ (rng.random((rank, size)) - rng.choice([0, 0.5])) + speck


def near_copies(rng, rows, size):
    """Columns that nearly repeat or oppose one another."""
    Z = rng.normal(size=(rows, size))[:, rng.integers(0, size // 2 + 1, size)] * rng.choice([1, 1, -1], size)
    return Z + rng.choice([0, 10 ** rng.uniform(-12, -2)]) * rng.normal(size=(rows, size))


def decays(rng, rows, size):
    """Exponentials, as in relaxation measurements."""
    return np.exp(-np.linspace(0, 5, rows)[:, None] * 10 ** rng.uniform(-1, 1, size))


def heavy_rows(rng, rows, size):
    """Mostly zeros, with a row that is weighted to act as a constraint."""
    Z = rng.random((rows, size)) * (rng.random((rows, size)) < max(0.01, 4 / rows))
    Z[-1] = 10 ** rng.uniform(0, 7)
    return Z


FAMILIES = (offset, ill_conditioned, deficient, near_copies, decays, heavy_rows)


@dataclass(frozen=True)
class Fit:
    Z: np.ndarray
    y: np.ndarray
    planted: np.ndarray  # feasible, so the least misfit is no more than its own
    options: dict
    is_sparse: bool

    def solve(self, **options):
        Z = sparse.csr_array(self.Z) if self.is_sparse else self.Z
        return qr.nnls(Z, self.y, **self.options, **options)

    def misfit(self, x):
        return float(np.linalg.norm(self.Z.astype(np.longdouble) @ x - self.y))

    def by_scipy(self):
        """SciPy's answer in float64, or None. On the simplex it fits the columns' differences from y."""
        Z, y = np.float64(self.Z), np.float64(self.y)
        if "B" in self.options:
            return None
        if self.options:
            D = Z - y[:, None]
            Z, y = np.vstack([D / (np.abs(D).max() or 1), np.ones(Z.shape[1])]), np.append(0 * y, 1)
        try:
            x = scipy.optimize.nnls(Z, y)[0]
        except RuntimeError:
            return None
        return x / x.sum() if self.options else x

    def excess(self, x, other):
        """How much worse x fits than `other`, in units of what rounding Z and y can change."""
        terms = np.abs(np.float64(self.Z)) @ np.maximum(x, other) + np.abs(self.y)
        rounding = np.finfo(self.Z.dtype).eps * np.linalg.norm(terms)
        return (self.misfit(x) - self.misfit(other)) / max(rounding, 1e-300)

    def fault(self, x, reference):
        """What is wrong with an x that claims to be optimal, or None."""
        eps, is_single = np.finfo(x.dtype).eps, x.dtype == np.float32
        x = np.float64(x)
        if not (x >= 0).all() or (self.options.get("simplex") and abs(x.sum() - 1) > 8 * eps):
            return "infeasible"
        B, c = self.options.get("B"), self.options.get("c")
        if B is not None and (np.abs(B @ x - c) > (1e-5 if is_single else 1e-10) * (np.abs(B) @ x)).any():
            return "off Bx = c"
        excess = max(self.excess(x, other) for other in (self.planted, reference) if other is not None)
        return f"{excess:.3g} roundings worse" if excess > (1 if is_single else 32) else None


def hard_fit(seed, sizes=(2, 3, 5, 8, 12, 20, 33, 60)):
    """A third are wide, a quarter float32, a fifth sparse; the noise is from none to all of y."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice(sizes))
    rows = int(rng.integers(1, size)) if rng.random() < 1 / 3 else size + int(rng.integers(0, 3 * size))
    Z = FAMILIES[seed % len(FAMILIES)](rng, rows, size)
    Z = Z * 10 ** (rng.uniform(-1, 1, size) * rng.choice([0, 0, 0, 4])) * 10 ** rng.uniform(-6, 6)
    dtype = np.float32 if rng.random() < 0.25 else np.float64
    x = rng.uniform(0.1, 1, size) * (rng.random(size) < rng.choice([0.2, 0.6, 1]))
    x[rng.integers(size)] = 1.0
    x /= x.sum()
    y = np.float64(dtype(Z)) @ x
    noise = rng.choice([0, 10 ** rng.uniform(-14, 0), 10 ** rng.uniform(-4, 0.5)])
    y += noise * np.abs(y).mean() * rng.normal(size=rows)
    return Fit(dtype(Z), dtype(y), x, _constraints(rng, x), rng.random() < 0.2)


def _constraints(rng, x):
    """Bounds alone, the simplex, a simplex for each group, or a few whole-number rows."""
    kind = rng.choice(["bounds", "simplex", "groups", "rows"], p=[0.45, 0.4, 0.075, 0.075])
    if kind in ("bounds", "simplex"):
        return {"simplex": True} if kind == "simplex" else {}
    if kind == "groups":
        groups = 1 + len(x) // 3
        B = np.eye(groups)[:, np.arange(len(x)) % groups]
    else:
        B = rng.integers(-1, 3, (rng.integers(1, 4), len(x))) * 1.0
    return {"B": B, "c": B @ x}
