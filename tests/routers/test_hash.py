import pytest
import torch

import quadroute as qr

IDS = torch.arange(4096)


def experts_of(router, ids=IDS):
    return router(torch.randn(len(ids), 4), token_ids=ids).experts


@pytest.mark.parametrize("counts", [None, torch.arange(100)])
def test_a_route_depends_on_the_id_alone(counts):
    router = qr.HashRouter(4, 12, 3, token_counts=counts)
    ids = torch.randint(4096, (500,))
    assert torch.equal(experts_of(router, ids), experts_of(router)[ids])
    assert (router(torch.randn(500, 4), token_ids=ids).weights == 1 / 3).all()
    assert not list(router.parameters())


def test_the_seed_fixes_the_table_and_layers_without_one_differ():
    tables = [experts_of(qr.HashRouter(4, 8, seed=seed)) for seed in (1, 1, 2, None, None)]
    assert torch.equal(tables[0], tables[1])
    for first, second in ((0, 2), (3, 4)):
        assert (tables[first] == tables[second]).float().mean() < 0.25


@pytest.mark.parametrize("stride", [1, 8, 1024])
def test_random_tables_spread_ids_as_a_fair_draw_would(stride):
    load = experts_of(qr.HashRouter(4, 8, seed=0), IDS * stride).flatten().bincount()
    # The 99.9% point of chi-squared with 7 degrees of freedom.
    assert ((load - 512) ** 2 / 512).sum() < 24.3


@pytest.mark.parametrize(("experts", "top_k"), [(8, 1), (64, 1), (6, 2), (16, 4)])
def test_balanced_tables_are_as_even_as_the_greedy_rule(experts, top_k):
    counts = 100_000 // (IDS + 1)
    greedy = torch.zeros(experts)
    for count in counts:
        greedy[greedy.argsort()[:top_k]] += count
    picks = experts_of(qr.HashRouter(4, experts, top_k, token_counts=counts))
    load = picks.flatten().bincount(counts.repeat_interleave(top_k))
    assert load.max() <= 1.01 * greedy.max()


def test_missing_ids_are_named():
    with pytest.raises(ValueError, match="token_ids"):
        qr.HashRouter(4, 8)(torch.randn(3, 4))
