import numpy as np
import pytest

from quadroute.qp.direct.groups import FAILED, solve_groups


def columns(kind, rng, size):
    if kind == "ranks":
        return np.eye(size // 2)[:, rng.integers(size // 2, size=size)]
    return rng.normal(size=(2 * size if kind == "tall" else size // 3, size))


@pytest.mark.parametrize("kind", ["ranks", "tall", "wide", "wide, with a slope where it is flat"])
def test_every_group_spends_its_total_where_the_gradient_is_least(kind):
    rng = np.random.default_rng(0)
    for groups in rng.integers(3, 40, size=60):
        group = rng.permutation(np.repeat(np.arange(groups), rng.integers(1, 5, size=groups)))
        totals = rng.random(groups) * (rng.random(groups) > 0.1)
        Z = columns(kind, rng, len(group))
        A, b = Z.T @ Z, Z.T @ Z @ rng.random(len(group)) * 0.4
        if "slope" in kind:
            b += rng.normal(size=len(b))
        x, least = np.empty(len(group)), np.full(groups, np.inf)

        assert solve_groups(A, b, group, totals, x) != FAILED
        np.minimum.at(least, group, A @ x - b)
        slack = A @ x - b - least[group]
        assert x.min() >= 0 and (x * slack).max() < 1e-11
        np.testing.assert_allclose(np.bincount(group, x), totals, atol=1e-14)
