import numpy as np
import pytest
import torch

from quadroute.layer.parallel.rounds import assign_picks, plan_rounds
from quadroute.placement import plan_copies


@pytest.mark.parametrize("seed", range(40))
def test_every_pick_reaches_its_expert_once_and_no_round_passes_the_limit(seed):
    rng = np.random.default_rng(seed)
    ranks = int(rng.integers(2, 7))
    num_experts, limit = ranks * int(rng.integers(2, 5)), int(rng.integers(ranks, 80))
    odds = rng.dirichlet(np.full(num_experts + 1, 0.2))
    picks = [rng.choice(num_experts + 1, (rng.integers(60), 2), p=odds) - 1 for _ in range(ranks)]
    counts = np.stack([np.bincount(each[each >= 0], minlength=num_experts) for each in picks])
    placement = plan_copies(counts.sum(0)[None], ranks=ranks, redundant=ranks * (seed % 3))
    experts, shares = placement.experts[0], placement.split(counts.sum(0)[None])[0]

    moves = plan_rounds(counts, experts, shares, limit)
    assert (moves.sum((0, 1)) == shares).all()
    assert moves.sum((1, 3)).max() <= limit and moves.sum((2, 3)).max() <= limit
    if counts.sum(1).max() <= limit:
        assert len(moves) == max(1, np.ceil(shares.sum(1).max() / limit))
    for rank, own in enumerate(picks):
        rounds, slots = (each.numpy() for each in assign_picks(torch.tensor(own), experts, moves[:, rank]))
        assert (np.where(slots >= 0, experts.ravel()[slots], -1) == own).all()
        for number, sent in enumerate(moves[:, rank]):
            assert (np.bincount(slots[rounds == number], minlength=sent.size) == sent.ravel()).all()
