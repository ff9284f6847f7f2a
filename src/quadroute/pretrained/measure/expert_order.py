"""Order a layer's experts so that expert-parallel ranks, which hold equal runs of them, get even loads."""

from math import gcd

import numpy as np
from numpy.typing import NDArray

from quadroute.placement import plan_placement
from quadroute.placement.inputs import divisors
from quadroute.placement.splitting import excess
from quadroute.runtime.errors import InputError, check_count


def check_ranks(ranks: int, num_experts: int) -> None:
    check_count("ranks", ranks, 1)
    if num_experts % ranks:
        working = ", ".join(map(str, divisors(num_experts)))
        raise InputError(
            f"{ranks} ranks cannot hold equal shares of {num_experts} experts; these can: {working}"
        )


def rank_loads(loads: NDArray, ranks: int) -> NDArray:
    """Each rank's tokens, from (windows, experts) `loads` taken as one batch."""
    return loads.sum(0).reshape(ranks, -1).sum(1)


def violations(loads: NDArray, order: NDArray, ranks: int) -> tuple[float, float]:
    """The busiest rank over the mean, less 1, before and after reordering."""
    return float(excess(rank_loads(loads, ranks))), float(excess(rank_loads(loads[:, order], ranks)))


def even_order(loads: NDArray, ranks: int, groups: int) -> NDArray:
    """An order planned on (windows, experts) `loads`, and never worse on them than the present one.

    A grouped router scores runs of experts, so groups move whole, and an expert moves only inside its own.
    """
    present = np.arange(loads.shape[1])
    members = present.reshape(groups, -1)
    if ranks % groups == 0:
        # The planner takes each group for a layer, with ranks of its own.
        places = plan_placement(loads[:, members], ranks=ranks // groups).experts.reshape(groups, -1)
        order = np.take_along_axis(members, places, 1).ravel()
    else:
        # It takes each group for an expert. Every run of ranks that holds whole groups gets an even load.
        places = plan_placement(loads[:, None, members].sum(-1), ranks=gcd(groups, ranks)).experts
        order = members[places].ravel()
    before, after = violations(loads, order, ranks)
    return order if after < before else present
