from itertools import combinations

import numpy as np
import pytest
from sympy import factorint

import quadroute as qr
from quadroute.routers.latin.cells import latin_cells, random_cells
from quadroute.routers.latin.packing import pack


@pytest.mark.parametrize("n", [*range(2, 65), 128, 160, 256, 384])
def test_squares_are_latin_and_pairwise_orthogonal(n):
    squares = qr.latin_squares(n)
    if len(factorint(n)) == 1:
        assert len(squares) == n - 1
    assert squares.shape[1:] == (n, n)
    assert (np.sort(squares, axis=1) == np.arange(n)[:, None]).all()
    assert (np.sort(squares, axis=2) == np.arange(n)).all()
    flat = squares.reshape(len(squares), -1).astype(np.intp)
    for index, high in enumerate(flat * n):
        for low in flat[:index]:
            seen = np.zeros(n * n, bool)
            seen[high + low] = True
            assert seen.all()


def test_count_takes_the_first_squares():
    assert [len(qr.latin_squares(n)) for n in (6, 12, 60, 384)] == [1, 2, 2, 2]
    assert (qr.latin_squares(9, 3) == qr.latin_squares(9)[:3]).all()


@pytest.mark.parametrize(
    ("n", "count", "cause"),
    [(0, 1, "order"), (10**9, 1, "order"), (6, 2, "from 1 to 1"), (1024, None, "limit")],
)
def test_impossible_squares_are_refused(n, count, cause):
    with pytest.raises(ValueError, match=cause):
        qr.latin_squares(n, count)


def pair_counts(cells, n):
    counts = np.zeros((n, n), int)
    for first, second in combinations(range(cells.shape[-1]), 2):
        np.add.at(counts, (cells[..., first], cells[..., second]), 1)
    return (counts + counts.T)[~np.eye(n, dtype=bool)]


@pytest.mark.parametrize(
    ("n", "size", "slack"),
    [(2, 2, 0), (8, 3, 0), (12, 2, 0), (64, 5, 0), (4, 4, 0), (6, 3, 2), (60, 5, 4), (160, 9, 6)],
)
def test_cells_cover_labels_and_pairs_evenly(n, size, slack):
    cells = latin_cells(n, size)
    assert (np.diff(np.sort(cells, axis=2)) > 0).all()
    assert (np.sort(cells, axis=1) == np.arange(n)[:, None]).all()
    assert np.ptp(pair_counts(cells, n)) <= slack


def test_random_cells_are_distinct_but_uneven():
    cells = random_cells(16, 3, np.random.default_rng(0))
    assert (np.diff(np.sort(cells, axis=2)) > 0).all()
    assert np.ptp(pair_counts(cells, 16)) > 4


@pytest.mark.parametrize(("n", "leading"), [(8, 1), (64, 4)])
def test_packing_evens_a_zipf_vocabulary(n, leading):
    weights = 1 / np.arange(200.0, 8000)
    cells = pack(weights, latin_cells(n, leading + 1), leading, np.random.default_rng(0))
    carried = sum(np.bincount(column, weights, n) for column in cells.T[:leading])
    assert carried.max() < 1.01 * carried.mean()
