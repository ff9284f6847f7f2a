import numpy as np
import pytest
import torch
from scipy.optimize import linprog

import quadroute as qr


def random_placement(rng, experts, ranks, redundant, layers=1, rule="exact"):
    """Copies fall anywhere, even twice on a rank, as other planners' do."""
    ids = [
        rng.permutation(np.r_[np.arange(experts), rng.integers(experts, size=redundant)])
        for _ in range(layers)
    ]
    return qr.Placement(np.reshape(ids, (layers, ranks, -1)), rule=rule)


def least_busiest_rank(layout, load):
    ranks, slots = layout.shape
    by_rank = np.c_[np.repeat(np.eye(ranks), slots, axis=1), -np.ones(ranks)]
    by_expert = np.c_[np.eye(len(load))[:, layout.ravel()], np.zeros(len(load))]
    return linprog(np.eye(layout.size + 1)[-1], by_rank, np.zeros(ranks), by_expert, load).fun


@pytest.mark.parametrize("scale", [0.7, 5, 1e4, 1e9])
def test_the_exact_split_has_the_least_busiest_rank_in_whole_tokens(scale):
    rng = np.random.default_rng(0)
    for _ in range(50):
        ranks, homes, spare = rng.integers(2, 17), rng.integers(1, 5), rng.integers(0, 4)
        plan = random_placement(rng, ranks * homes, ranks, ranks * spare)
        loads = rng.poisson(scale * rng.lognormal(sigma=rng.choice([0, 0.3, 1.5]), size=(1, ranks * homes)))
        shares, least = plan.split(loads), least_busiest_rank(plan.experts[0], loads[0])

        assert shares.dtype == np.int64 and shares.min() >= 0
        assert (np.bincount(plan.experts.ravel(), shares.ravel()) == loads[0]).all()
        assert shares.sum(-1).max() == np.ceil(least - 1e-3)
        assert plan.rank_loads(loads).max() == pytest.approx(least)


def test_the_exact_split_is_the_solvers_least_squares():
    rng = np.random.default_rng(1)
    plan, loads = random_placement(rng, 16, 8, 8), rng.integers(100, size=(1, 16))
    Z, B = np.repeat(np.eye(8), 3, axis=1), np.eye(16)[:, plan.experts.ravel()]
    solution = qr.nnls(Z, np.full(8, loads.sum() / 8), B=B, c=loads[0])
    np.testing.assert_allclose(plan.rank_loads(loads)[0], Z @ solution.x, atol=1e-6)


def test_the_even_split_gives_copies_equal_shares():
    plan = qr.Placement([[[0, 1], [0, 2], [0, 3]]])
    loads = [[10, 1, 2, 8]]
    assert plan.split(loads).tolist() == [[[4, 1], [3, 2], [3, 8]]]
    assert plan.imbalance(loads) == pytest.approx([(10 / 3 + 8) / 7 - 1])
    assert plan.imbalance(loads, split="exact") == pytest.approx([8 / 7 - 1])
    assert plan.imbalance([[0, 0, 0, 0]]) == [0]


def test_a_batch_of_tensors_is_split_as_its_rows_are():
    rng = np.random.default_rng(2)
    plan, loads = random_placement(rng, 64, 16, 16, layers=5), rng.integers(200, size=(2, 9, 5, 64))
    shares = plan.split(torch.tensor(loads, dtype=torch.bfloat16))
    assert shares.shape == (2, 9, 5, 16, 5) and shares.dtype == torch.int64
    alone = qr.Placement(plan.experts[3:4], rule="exact")
    assert (shares[1, 7, 3].numpy() == alone.split(loads[1, 7, 3:4])[0]).all()
    assert plan.split(loads[:0]).shape == (0, 9, 5, 16, 5)


@pytest.mark.parametrize("rule", ["even", "exact"])
def test_processes_that_assign_their_own_picks_fill_the_slots_exactly(rule):
    rng = np.random.default_rng(3)
    plan = random_placement(rng, 12, 4, 8, layers=2, rule=rule)
    picks = rng.integers(-1, 12, size=(3, 50, 2))
    counts = np.array([np.bincount(part[part >= 0], minlength=12) for part in picks])
    earlier = counts.cumsum(0) - counts
    slots = np.array(
        [plan.assign(picks[i], layer=1, loads=counts.sum(0), earlier=earlier[i]) for i in range(3)]
    )

    assert (np.where(slots < 0, -1, plan.experts[1].ravel()[slots]) == picks).all()
    assert (np.bincount(slots[slots >= 0], minlength=20) == plan.split([counts.sum(0)] * 2)[1].ravel()).all()
    assert (plan.assign(torch.tensor(picks), layer=1).numpy() == slots).all()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda plan: plan.split([[1, 2.5, 3]]), r"whole numbers of tokens, but loads\[0, 1\] is 2.5"),
        (lambda plan: plan.split([[1, 2]]), "1 layers, 3 experts"),
        (lambda plan: plan.imbalance([[1, -2, 3]]), r"loads\[0, 1\] is -2"),
        (lambda plan: plan.assign([0, 3]), "below 3, got 3"),
        (lambda plan: plan.assign([0, 0], loads=[1, 1, 1]), "count these picks"),
        (lambda plan: plan.assign([0], layer=1), "layer must be from 0 to 0"),
        (lambda plan: qr.Placement([[[0, 2], [0, 2]]]), "expert 1 has no slot in layer 0"),
        (lambda plan: qr.Placement([[[0, -1]]]), "expert ids must be from 0"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(qr.InputError, match=cause):
        call(qr.Placement([[[0, 1], [0, 2]]]))
