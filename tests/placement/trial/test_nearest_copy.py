import numpy as np
import pytest

from quadroute.placement import Placement
from quadroute.placement.trial.nearest_copy import nearest_rank_loads, renumber_ranks


def rank_by_rank(layout, load, nodes):
    """Each rank sends an equal part of every expert's tokens to the nearest copy."""
    ranks, size = len(layout), len(layout) // nodes
    received = np.zeros(ranks)
    for sender, expert in np.ndindex(ranks, len(load)):
        holders = [rank for rank in range(ranks) if expert in layout[rank]]
        near = [rank for rank in holders if rank // size == sender // size]
        targets = [sender] if sender in holders else near[:1] if 0 < len(near) < len(holders) else holders
        received[targets] += load[expert] / ranks / len(targets)
    return received


@pytest.mark.parametrize("nodes", [1, 2, 4])
def test_rank_loads_are_those_of_each_ranks_own_choice(nodes):
    random = np.random.default_rng(0)
    experts = random.random((3, 8, 6)).argsort()[..., :3]
    loads = random.integers(100, size=(1, 3, 6))
    expected = [rank_by_rank(layout, load, nodes) for layout, load in zip(experts, loads[0], strict=True)]
    assert np.allclose(nearest_rank_loads(experts, loads, nodes)[0], expected)


def test_renumbering_keeps_each_ranks_experts_and_restores_the_even_split():
    # Experts 0 and 1 each have three copies, and both straddle the two nodes.
    experts = np.array([[[0, 2], [0, 3], [1, 4], [5, 6], [0, 7], [1, 8], [1, 9], [10, 11]]])
    loads = np.array([[[90, 90, *[10] * 10]]])
    assert not np.allclose(nearest_rank_loads(experts, loads, 2), Placement(experts).rank_loads(loads))
    renumbered = renumber_ranks(experts, loads, 2)
    assert sorted(renumbered[0].tolist()) == sorted(experts[0].tolist())
    assert np.allclose(nearest_rank_loads(renumbered, loads, 2), Placement(renumbered).rank_loads(loads))
