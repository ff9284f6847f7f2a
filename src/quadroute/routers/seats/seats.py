"""Seating: every item gets `picks` distinct labels, and no label gets more items than its capacity.

Item t of the order holds the reserved seats `(t * picks + j) % labels`, which are consecutive entries of
the rows of the cyclic Latin square. The order is cut into groups, which share out the spare seats and are
seated independently, and each group into blocks, whose items choose at once. A candidate is open to an item
if it has more free seats than there are earlier items in the block that could take one. An item takes its
best open candidates, and makes up the number from its own seats.

Scores are rounded to integers, so that every kernel seats alike.
"""

from typing import Any

import torch
from torch import Tensor

from quadroute.runtime.operators import operator

MAX_CANDIDATES = 64
PER_MILLE = 1000
SCORE_UNIT = 512
SCORE_LIMIT = 2**18
# A key is score * LABEL_SPAN + label, so one maximum finds both.
LABEL_SPAN = 1024
OWN_SCORE = -3 * SCORE_LIMIT
CLOSED = -(2**30)
# With fewer spare seats than this, a group forces many items; with more blocks, a GPU waits.
GROUP_SPARE = 16
GROUP_BLOCKS = 32
# Earlier items of a block may close about 1 / BLOCK_SHARE of a label's spare seats, and fewer of scarce ones.
BLOCK_SHARE = 4
# A seat's price is inverse to the seats left. It is in full only with PRICED_SPARE spare seats: with few,
# capacity alone evens the loads. It climbs through a group, since only the final loads count.
PRICED_SPARE = 12
FIRST_PRICE = SCORE_UNIT // 2
LAST_PRICE = 10 * SCORE_UNIT


def per_mille(factor: float) -> int:
    """A capacity factor in thousandths, rounded down, so that capacities are exact integers."""
    return int(factor * PER_MILLE + 1e-6)


def seat_count(items: Any, picks: int, labels: int, factor: int) -> Any:
    """The capacity of a label, for a factor in thousandths."""
    return max(-(-items * picks * factor // (labels * PER_MILLE)), picks * -(-items // labels))


def block_limit(candidates: int, picks: int) -> int:
    """The most items in a block: what one GPU thread block holds in registers."""
    return min(128, 2048 >> (candidates + picks - 1).bit_length())


@operator(__name__)
def seat(
    scores: Tensor,
    candidates: Tensor,
    order: Tensor | None,
    count: Tensor | None,
    rows: int,
    picks: int,
    labels: int,
    factor: int,
) -> tuple[Tensor, Tensor]:
    """The labels of each item, best first, and the number of items that each label got.

    `scores` (float32) and `candidates` (int32) are (items, size). The first `count` items of `order` are
    seated, and the rest get -1. With no `order`, the items are `rows` rows, read column by column.
    """
    return scores.new_empty((len(scores), picks), dtype=torch.int64), scores.new_empty(
        labels, dtype=torch.int64
    )
