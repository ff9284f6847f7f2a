"""EPLB's rule, the default of the serving engines: copy the heaviest experts, and pack them heaviest first.

It sees summed loads only, and may put two copies of an expert on one rank. Reports use it as the baseline.
"""

from typing import Any

import numpy as np

from quadroute.placement.inputs import check_sizes, checked_steps
from quadroute.placement.placement import Placement
from quadroute.placement.search.layouts import eplb_layout


def plan_eplb(loads: Any, *, ranks: int, redundant: int = 0, groups: int = 1, nodes: int = 1) -> Placement:
    summed = checked_steps(loads).sum(0)
    check_sizes(summed.shape[1], ranks=ranks, redundant=redundant, groups=groups, nodes=nodes)
    layouts = [
        eplb_layout(load, ranks=ranks, redundant=redundant, groups=groups, nodes=nodes) for load in summed
    ]
    return Placement(np.stack(layouts))
