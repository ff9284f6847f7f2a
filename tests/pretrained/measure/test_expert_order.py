import numpy as np
import pytest

from quadroute.pretrained.measure.expert_order import even_order, rank_loads, violations


def test_a_planted_even_split_is_found():
    loads = np.array([[9, 8, 7, 6, 4, 3, 2, 1]]) * 100
    assert rank_loads(loads[:, even_order(loads, 4, 1)], 4).tolist() == [1000] * 4


@pytest.mark.parametrize(("ranks", "groups"), [(4, 1), (2, 4), (8, 2), (3, 4), (6, 4), (24, 1), (1, 1)])
def test_an_order_is_a_permutation_that_keeps_groups_whole_and_is_never_worse(ranks, groups):
    random, gain = np.random.default_rng(0), 0
    for rates in random.pareto(2, (20, 24)):
        loads = random.poisson(100 * rates, (5, 24))
        order = even_order(loads, ranks, groups)
        assert sorted(order) == list(range(24))
        assert all(len(set(group)) == 1 for group in order.reshape(groups, -1) // (24 // groups))
        before, after = violations(loads, order, ranks)
        assert after <= before
        gain += before - after
    assert gain > 0 or ranks in (1, 3, 24)
