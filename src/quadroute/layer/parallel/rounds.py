"""Which rows go from which rank to which slot, in which round. Every rank works out the same answer.

An expert's rows form one queue, ordered by the rank that sends them, and its slots take consecutive parts
of that queue. A rank's slots in turn form one queue, which is cut into equal parts, one for each round.
"""

import numpy as np
import torch
from torch import Tensor


def plan_rounds(counts: np.ndarray, experts: np.ndarray, shares: np.ndarray, limit: int | None) -> np.ndarray:
    """Rows by (round, sender, receiver, slot), such that no rank gets more than `limit` in a round.

    `counts` is (ranks, E), each rank's picks. `experts` and `shares` are (ranks, slots): each slot's expert,
    and how many rows it takes.
    """
    busiest = int(shares.sum(1).max())
    if limit is None or busiest == 0:
        return _moves(counts, experts, shares, rounds=1)
    rounds = -(-busiest // limit)
    while True:
        moves = _moves(counts, experts, shares, rounds)
        # Only a batch of more than max_tokens can give a rank too much to send.
        most_sent = int(moves.sum((2, 3)).max())
        if most_sent <= limit or rounds >= busiest:
            return moves
        rounds = min(-(-rounds * most_sent // limit), busiest)


def assign_picks(picks: Tensor, experts: np.ndarray, sent: np.ndarray) -> tuple[Tensor, Tensor]:
    """Each pick's round, and its slot counted across the ranks; -1 where the pick is empty.

    `sent` is this rank's part of `plan_rounds`, by (round, receiver, slot).
    """
    rounds, slots = len(sent), experts.size
    by_expert = experts.ravel().argsort(kind="stable")
    labels = by_expert[:, None] + slots * np.arange(rounds)
    queue = labels.ravel().repeat(sent.reshape(rounds, slots).T[by_expert].ravel())
    queue = np.pad(queue, (picks.numel() - len(queue), 0), constant_values=-1)
    assigned = torch.empty_like(picks.flatten())
    assigned[picks.flatten().argsort(stable=True)] = torch.from_numpy(queue).to(picks.device)
    assigned = assigned.view(picks.shape)
    return assigned // slots, (assigned % slots).where(assigned >= 0, -1)


def _moves(counts: np.ndarray, experts: np.ndarray, shares: np.ndarray, rounds: int) -> np.ndarray:
    by_expert = np.zeros_like(counts)
    np.put_along_axis(by_expert, experts, shares, axis=1)
    start_in_expert = np.take_along_axis(_starts(by_expert, axis=0), experts, axis=1)
    rows_a_round = -(-shares.sum(1, keepdims=True) // rounds)
    cuts_in_rank = np.arange(rounds + 1)[:, None, None] * rows_a_round
    cuts_in_expert = start_in_expert + (cuts_in_rank - _starts(shares, axis=1)).clip(0, shares)
    sender_starts, sender_ends = _starts(counts, axis=0)[:, experts], counts.cumsum(0)[:, experts]
    return np.diff(cuts_in_expert[:, None].clip(sender_starts, sender_ends), axis=0)


def _starts(lengths: np.ndarray, axis: int) -> np.ndarray:
    return lengths.cumsum(axis) - lengths
