import numpy as np
import pytest

from quadroute.pretrained.measure.ranks import even_order, max_violation, rank_loads


def test_a_planted_even_split_is_found():
    load = np.array([9, 8, 7, 6, 4, 3, 2, 1])
    assert rank_loads(load[even_order(load, 4)], 4).tolist() == [10] * 4


@pytest.mark.parametrize(("ranks", "groups"), [(4, 1), (2, 4), (8, 2), (3, 4), (24, 1), (1, 1)])
def test_an_order_is_a_permutation_that_keeps_groups_whole_and_is_never_worse(ranks, groups):
    for load in np.random.default_rng(0).pareto(2, (20, 24)):
        order = np.array(even_order(load, ranks, groups))
        assert sorted(order) == list(range(24))
        assert all(len(set(group)) == 1 for group in order.reshape(groups, -1) // (24 // groups))
        assert max_violation(rank_loads(load[order], ranks)) <= max_violation(rank_loads(load, ranks)) + 1e-12
