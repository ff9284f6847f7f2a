"""EPLB's rule, the default of the serving engines: copy the heaviest experts, and pack them heaviest first.

It sees summed loads only, and may put two copies of an expert on one rank. It is the baseline of every report.
"""

from typing import Any

import numpy as np

from quadroute.placement.inputs import check_sizes, checked_steps
from quadroute.placement.layouts import count_copies, pack
from quadroute.placement.placement import Placement


def plan_eplb(loads: Any, *, ranks: int, redundant: int = 0, groups: int = 1, nodes: int = 1) -> Placement:
    summed = checked_steps(loads).sum(0)
    check_sizes(summed.shape[1], ranks=ranks, redundant=redundant, groups=groups, nodes=nodes)
    layouts = [
        eplb_layout(load, ranks=ranks, redundant=redundant, groups=groups, nodes=nodes) for load in summed
    ]
    return Placement(np.stack(layouts))


def eplb_layout(load: np.ndarray, *, ranks: int, redundant: int, groups: int, nodes: int) -> np.ndarray:
    members = np.arange(len(load)).reshape(groups, -1)
    layouts = []
    for node_groups in pack(load[members].sum(1), np.ones(groups, np.int64), nodes, False):
        experts = members[node_groups].ravel()
        copies = count_copies(load[experts], redundant // nodes, redundant + 1)
        layouts.append(experts[pack(load[experts], copies, ranks // nodes, False)])
    return np.concatenate(layouts)
