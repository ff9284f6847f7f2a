"""First layouts for the search to improve."""

from math import gcd

import numpy as np

from quadroute.runtime.kernels import kernel


@kernel
def count_copies(weight: np.ndarray, redundant: int, most: int) -> np.ndarray:
    """Slots for each expert: each spare one goes to the expert that weighs most per slot, up to `most`."""
    copies = np.ones(len(weight), np.int64)
    per_slot = weight.copy()
    for _ in range(redundant):
        expert = np.argmax(per_slot)
        copies[expert] += 1
        per_slot[expert] = weight[expert] / copies[expert] if copies[expert] < most else -np.inf
    return copies


@kernel
def pack(weight: np.ndarray, copies: np.ndarray, ranks: int, apart: bool) -> np.ndarray:
    """Put each copy, heaviest first, on the lightest rank with room. `apart` allows a rank only one."""
    slots = copies.sum() // ranks
    layout = np.empty((ranks, slots), np.int64)
    filled, rank_load = np.zeros(ranks, np.int64), np.zeros(ranks)
    for expert in np.argsort(-weight / copies, kind="mergesort"):
        for _ in range(copies[expert]):
            best = -1
            for rank in range(ranks):
                if filled[rank] == slots or (
                    apart and filled[rank] and layout[rank, filled[rank] - 1] == expert
                ):
                    continue
                # Filling the emptiest ranks first always leaves enough ranks with room for the next expert.
                fuller = filled[rank] - filled[best] if apart else 0
                if best < 0 or fuller < 0 or (fuller == 0 and rank_load[rank] < rank_load[best]):
                    best = rank
            layout[best, filled[best]] = expert
            filled[best] += 1
            rank_load[best] += weight[expert] / copies[expert]
    return layout


def eplb_layout(load: np.ndarray, *, ranks: int, redundant: int, groups: int, nodes: int) -> np.ndarray:
    """EPLB's rule: pack the groups into nodes, then copy and pack each node's experts."""
    members = np.arange(len(load)).reshape(groups, -1)
    layouts = []
    for node_groups in pack(load[members].sum(1), np.ones(groups, np.int64), nodes, apart=False):
        experts = members[node_groups].ravel()
        copies = count_copies(load[experts], redundant // nodes, redundant + 1)
        layouts.append(experts[pack(load[experts], copies, ranks // nodes, apart=False)])
    return np.concatenate(layouts)


def latin_columns(ranks: int) -> np.ndarray:
    """Columns of the cyclic Latin square `(rank + column) % ranks`, as (columns, ranks) successors.

    Each of these leads through all ranks in one cycle, and no two join the same pair of ranks. The first
    steps to the neighbour, and the next jump about sqrt(ranks), so that two columns make every path short.
    """
    jumps = [jump for jump in range(2, ranks // 2 + 1) if gcd(jump, ranks) == 1]
    jumps.sort(key=lambda jump: abs(jump - ranks**0.5))
    return (np.arange(ranks) + np.array([1, *jumps])[:, None]) % ranks


def chain(weight: np.ndarray, copies: np.ndarray, ranks: int) -> np.ndarray | None:
    """Lay the copied experts end to end: each starts on the rank where the last ended, and follows a column.

    So `ranks - 1` copies join all ranks, whichever experts they belong to, and each further round of copies
    takes the next column. None if the ranks have too few slots for that.
    """
    columns = latin_columns(ranks)
    slots = copies.sum() // ranks
    held: list[list[int]] = [[] for _ in range(ranks)]
    rank = links = 0
    copied = np.flatnonzero(copies > 1)
    for expert in _heavy_beside_light(copied, weight[copied] / copies[copied]):
        for copy in range(copies[expert]):
            successor = columns[links // ranks % len(columns)]
            for _ in range(ranks):
                if len(held[rank]) < slots and expert not in held[rank]:
                    break
                rank = successor[rank]
            else:
                return None
            held[rank].append(expert)
            links += copy > 0

    per_slot = weight / copies
    rank_load = np.array([per_slot[experts].sum() if len(experts) < slots else np.inf for experts in held])
    for expert in np.argsort(-weight, kind="stable"):
        if copies[expert] == 1:
            rank = int(rank_load.argmin())
            held[rank].append(expert)
            rank_load[rank] += weight[expert] if len(held[rank]) < slots else np.inf
    return np.array(held)


def _heavy_beside_light(experts: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The heaviest, the lightest, the second heaviest, and so on."""
    ordered = experts[np.argsort(-weight, kind="stable")]
    return np.stack([ordered, ordered[::-1]], axis=1).ravel()[: len(ordered)]


def holdings(layout: np.ndarray) -> np.ndarray:
    """(experts, ranks): whether the rank holds the expert."""
    holds = np.zeros((layout.max() + 1, len(layout)), bool)
    holds[layout, np.arange(len(layout))[:, None]] = True
    return holds
