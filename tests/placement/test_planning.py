import subprocess
import sys

import numpy as np
import pytest
import torch

import quadroute as qr
from quadroute.placement import plan_copies
from quadroute.placement.eplb import plan_eplb


def traffic(seed, steps=60, layers=2, experts=32, skew=0.5):
    """Each step mixes three kinds of text, and each kind has favourite experts."""
    rng = np.random.default_rng(seed)
    kinds = rng.lognormal(sigma=skew, size=(3, layers, experts))
    return rng.poisson(300 * np.tensordot(rng.dirichlet(np.ones(3), size=steps), kinds, 1))


def assert_valid(plan, experts):
    for layout in plan.experts:
        assert set(layout.ravel()) == set(range(experts))
        assert all(len(set(rank)) == len(rank) for rank in layout)


def groups_of_nodes(plan, groups, nodes):
    by_node = plan.experts.reshape(len(plan.experts), nodes, -1) // (plan.num_experts // groups)
    return [[set(node) for node in layer] for layer in by_node]


@pytest.mark.parametrize("split", ["even", "exact"])
def test_plans_are_valid_and_no_worse_than_eplb_on_their_own_loads(split):
    rng = np.random.default_rng(0)
    for seed in range(25):
        nodes = int(rng.choice([1, 1, 2]))
        ranks, homes = nodes * int(rng.integers(1, 5)), int(rng.integers(1, 4)) * 2
        sizes = {"ranks": ranks, "groups": 2 * nodes, "nodes": nodes}
        sizes["redundant"] = ranks * int(rng.integers(0, min(3, ranks // nodes)))
        loads = traffic(seed, rng.choice([1, 3, 20]), 1, ranks * homes, skew=rng.choice([0.1, 0.5, 1.5]))
        plan, eplb = qr.plan_placement(loads, split=split, **sizes), plan_eplb(loads, **sizes)

        assert_valid(plan, ranks * homes)
        assert all(len(held) == 2 for held in groups_of_nodes(plan, 2 * nodes, nodes)[0])
        # On a few slots, two copies on one rank can beat every layout that keeps them apart.
        repeats = any(len(set(rank)) < len(rank) for rank in eplb.experts[0])
        slack = 0.01 if repeats and eplb.experts.size <= 24 else 1e-9
        assert plan.imbalance(loads).mean() <= eplb.imbalance(loads, split=split).mean() + slack


def test_a_planted_even_layout_is_found():
    rng = np.random.default_rng(1)
    planted = rng.multinomial(
        1000, np.ones(3) / 3, size=(20, 4)
    )  # Each rank's three experts share 1000 tokens.
    loads = rng.permutation(planted.reshape(20, 1, 12), axis=2)
    assert qr.plan_placement(loads, ranks=4).imbalance(loads).max() == 0


def test_experts_that_are_busy_together_go_apart():
    prose, code = np.array([9, 1] * 4), np.array([1, 9] * 4)
    loads = np.array([prose, code] * 3)[:, None]
    assert qr.plan_placement(loads, ranks=4).imbalance(loads).max() == 0
    assert plan_eplb(loads, ranks=4).imbalance(loads).min() > 0.5


@pytest.mark.parametrize(("split", "most"), [("even", 0.6), ("exact", 0.1)])
def test_unseen_steps_are_more_even_than_under_eplb(split, most):
    seen, unseen = np.split(traffic(2, steps=120), 2)
    plan = qr.plan_placement(seen, ranks=8, redundant=8, split=split)
    eplb = plan_eplb(seen, ranks=8, redundant=8)
    assert plan.imbalance(unseen).mean() < most * eplb.imbalance(unseen, split=split).mean()


def test_an_expert_that_outweighs_ranks_gets_enough_copies():
    loads = np.array([[100.0] + [2.0] * 31])
    assert qr.plan_placement(loads, ranks=8, redundant=8, split="exact").imbalance(loads) < 1e-9


@pytest.mark.parametrize(
    ("experts", "ranks", "redundant"), [(1, 1, 0), (1, 4, 3), (4, 8, 4), (4, 4, 12), (10, 4, 2)]
)
@pytest.mark.parametrize("split", ["even", "exact"])
def test_extreme_sizes(experts, ranks, redundant, split):
    assert_valid(
        qr.plan_placement(traffic(3, experts=experts), ranks=ranks, redundant=redundant, split=split), experts
    )


def test_unused_steps_and_dense_layers_change_nothing():
    loads = traffic(4, layers=1)
    recorded = np.pad(loads, ((0, 40), (1, 0), (0, 0)))
    plan = qr.plan_placement(torch.tensor(recorded), ranks=8, redundant=8)
    assert_valid(plan, 32)
    assert (plan.experts[1] == qr.plan_placement(loads, ranks=8, redundant=8).experts[0]).all()


@pytest.mark.parametrize("split", ["even", "exact"])
@pytest.mark.parametrize("layout", [{"groups": 1, "nodes": 1}, {"groups": 4, "nodes": 2}])
def test_replanning_keeps_to_its_limit_and_most_of_the_gain(split, layout):
    sizes = {"ranks": 8, "redundant": 8, "split": split, **layout}
    old, loads = qr.plan_placement(traffic(5, skew=0.8), **sizes), traffic(6, skew=0.8)
    fresh, limited = (qr.plan_placement(loads, previous=old, max_moved=most, **sizes) for most in (None, 0.2))

    assert_valid(limited, 32)
    assert (limited.experts != old.experts).mean((1, 2)).max() <= 0.2
    assert groups_of_nodes(limited, **layout) == groups_of_nodes(old, **layout)
    stale, best, kept = (plan.imbalance(loads).mean() for plan in (old, fresh, limited))
    assert stale - kept > 0.5 * (stale - best) > 0
    assert (qr.plan_placement(loads, previous=old, max_moved=0, **sizes).experts == old.experts).all()


def test_replanning_mends_another_planners_layout():
    loads, repeats = traffic(7, layers=1, experts=8), [[[0, 0, 1], [2, 3, 3], [4, 5, 6], [7, 1, 2]]]
    plan = qr.plan_placement(loads, ranks=4, redundant=4, previous=repeats, max_moved=0.25)
    assert_valid(plan, 8)
    assert (plan.experts != repeats).sum() <= 3
    with pytest.raises(qr.InputError, match=r"two copies on a rank.*max_moved=0.17"):
        qr.plan_placement(loads, ranks=4, redundant=4, previous=repeats, max_moved=0.1)
    with pytest.raises(qr.InputError, match="splits a group between nodes"):
        qr.plan_placement(loads, ranks=4, redundant=4, groups=2, nodes=2, previous=plan, max_moved=0)


@pytest.mark.parametrize("redundant", [0, 8, 16, 224])
@pytest.mark.parametrize("load", [traffic(8)[0, 0], np.zeros(32), np.arange(32) < 8, np.arange(32) == 5])
def test_copies_for_fixed_homes_even_out_any_batch(load, redundant):
    loads = 80.0 * load[None]
    plan = plan_copies(loads, ranks=8, redundant=redundant)
    assert_valid(plan, 32)
    assert (plan.experts[0, :, :4].ravel() == np.arange(32)).all()
    assert redundant == 0 or plan.imbalance(loads) < 1e-9


@pytest.mark.parametrize(
    ("loads", "options", "cause"),
    [
        (np.ones((2, 32)), {"ranks": 6}, "try redundant=4, or ranks=4 or 8"),
        (np.ones((2, 32)), {"ranks": 8, "redundant": 10}, "try redundant=8 or 16, or ranks=7 or 14"),
        (np.ones((2, 4)), {"ranks": 2, "redundant": 6}, "the most is redundant=4"),
        (np.ones((2, 32)), {"ranks": 8, "groups": 5}, "try groups=4 or 8"),
        (np.ones((2, 32)), {"ranks": 8, "groups": 4, "nodes": 3}, "try nodes=2 or 4"),
        (np.ones((2, 32)), {"ranks": 8, "nodes": 2}, "give the model's number of routing groups"),
        (np.ones((2, 32)), {"ranks": 2.0}, "ranks must be a whole number"),
        (np.ones((2, 8192)), {"ranks": 2}, "limit of 4,096 slots"),
        (np.ones((2, 32)), {"ranks": 8, "split": "lp"}, "one of even, exact"),
        (np.ones((2, 32)), {"ranks": 8, "max_moved": 0.2}, "give that as previous"),
        (np.ones((1, 2)), {"ranks": 2, "previous": [[[0, 1]]]}, r"\(1, 1, 2\), but this plan"),
        (np.ones(32), {"ranks": 8}, r"got \(32,\)"),
        ([[1, np.nan]], {"ranks": 2}, r"loads\[0, 1\] is nan"),
        ([[1, 2], [-1, np.inf]], {"ranks": 2}, r"loads\[1, 0\] is -1"),
        ([[1, 2], [1]], {"ranks": 2}, "different lengths"),
        (np.ma.masked_equal([[1, 2]], 2), {"ranks": 2}, "masked"),
    ],
)
def test_bad_input_names_the_cause_and_what_would_work(loads, options, cause):
    with pytest.raises(qr.InputError, match=cause):
        qr.plan_placement(loads, **options)


def test_planning_does_not_import_torch():
    program = (
        "import sys, quadroute as qr; qr.plan_placement([[1, 2]], ranks=2); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
