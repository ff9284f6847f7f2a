import math
from importlib import import_module

import pytest
import torch

from quadroute.routers.seats import seats_numba
from quadroute.routers.seats.seats import per_mille


def problem(kind, items, size, labels):
    candidates = torch.rand(items, labels).argsort(1)[:, :size].int()
    scores = torch.randn(items, size)
    if kind == "repeated":
        candidates = candidates[:1].expand(items, -1).contiguous()
    if kind == "tied":
        scores.zero_()
    if kind == "favoured":
        scores += 1e30 * (candidates == 0)
    if kind == "not finite":
        scores = torch.tensor([math.nan, math.inf, -math.inf, 0.0])[torch.randint(4, (items, size))]
    return scores, candidates


KINDS = ["random", "repeated", "tied", "favoured", "not finite"]


@pytest.mark.parametrize("kind", KINDS)
def test_everyone_is_seated_within_capacity(kind):
    for _ in range(150):
        labels = int(torch.tensor([2, 3, 6, 8, 12, 64, 160, 384])[torch.randint(8, ())])
        picks = int(torch.randint(1, min(8, labels) + 1, ()))
        size = min(labels, picks + int(torch.randint(3, ())))
        items = int(9000 ** torch.rand(()))
        factor = [1.0, 1.003, 1.1, 1.25, 7.0][torch.randint(5, ())]
        chosen, load = seats_numba.seat(
            *problem(kind, items, size, labels), None, None, 1, picks, labels, per_mille(factor)
        )
        assert chosen.min() >= 0
        assert (chosen.sort().values.diff() > 0).all()
        assert torch.equal(load, chosen.flatten().bincount(minlength=labels))
        assert load.max() <= max(
            math.ceil(factor * items * picks / labels), picks * math.ceil(items / labels)
        )


@pytest.mark.parametrize("items", [500, 20_000])
def test_no_seat_depends_on_a_later_item(items):
    scores, candidates = problem("random", items, 3, 8)
    before, _ = seats_numba.seat(scores, candidates, None, None, 1, 2, 8, 1100)
    for cut in torch.randint(1, items, (10,)):
        scores[cut:], candidates[cut:] = problem("repeated", items - int(cut), 3, 8)
        after, _ = seats_numba.seat(scores, candidates, None, None, 1, 2, 8, 1100)
        assert torch.equal(before[:cut], after[:cut])
        before = after


def test_with_room_to_spare_each_item_gets_its_best():
    _, candidates = problem("random", 300, 4, 8)
    scores = 20 * torch.rand(300, 4).argsort(1).float()
    chosen, _ = seats_numba.seat(scores, candidates, None, None, 3, 2, 8, 8000)
    assert torch.equal(chosen, candidates.gather(1, scores.topk(2).indices).long())


@pytest.mark.parametrize(
    ("items", "labels", "picks"),
    [(2048, 64, 1), (2048, 64, 4), (4096, 256, 8), (65536, 8, 2), (65536, 256, 2)],
)
def test_few_items_are_forced_off_their_candidates(items, labels, picks):
    scores, candidates = problem("random", items, picks + 1, labels)
    chosen, _ = seats_numba.seat(scores, candidates, None, None, 32, picks, labels, 1100)
    assert (chosen[:, :, None] != candidates[:, None]).all(-1).any(-1).float().mean() < 0.02


@pytest.mark.parametrize(
    ("kind", "rows", "length", "labels", "picks", "size", "factor", "masked"),
    [
        ("random", 3, 1700, 8, 2, 3, 2000, False),
        ("repeated", 7, 11, 6, 1, 2, 1100, True),
        ("tied", 1, 37, 2, 2, 2, 1000, False),
        ("favoured", 5, 41, 70, 8, 9, 1500, True),
        ("not finite", 2, 150, 12, 3, 5, 1250, False),
        ("random", 0, 5, 8, 1, 2, 1100, False),
        *(
            pytest.param(kind, 32, length, labels, picks, picks + 1, 1100, masked, marks=pytest.mark.gpu)
            for kind, masked in (("random", False), ("repeated", True))
            for length, labels, picks in ((2048, 8, 2), (1001, 384, 8), (64, 64, 1))
        ),
    ],
)
def test_the_gpu_seats_as_the_cpu_does(
    back_end, kernel_device, kind, rows, length, labels, picks, size, factor, masked
):
    seat = import_module(f"quadroute.routers.seats.seats_{back_end}").seat
    items = rows * length
    queue = (torch.randperm(items), torch.tensor(items * 3 // 4)) if masked else (None, None)
    tensors = (*problem(kind, items, size, labels), *queue)
    expected = seats_numba.seat(*tensors, rows, picks, labels, factor)
    moved = (None if tensor is None else tensor.to(kernel_device) for tensor in tensors)
    for found, wanted in zip(seat(*moved, rows, picks, labels, factor), expected, strict=True):
        assert torch.equal(found.cpu(), wanted)
