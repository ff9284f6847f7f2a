"""The compiled kernel among threads and processes, its disk cache, and its matrix products."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import quadroute as qr
from quadroute.qp.direct.kernel import batch
from quadroute.qp.direct.normal_equations import multiply

RNG = np.random.default_rng(0)
Z, Y = RNG.normal(size=(40, 24)), RNG.normal(size=(6000, 40))


def weights(rows=Y):
    return qr.nnls(Z, rows, simplex=True).x


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_thread_count_changes_no_bit_and_is_left_alone(threads):
    threads(1)
    alone = weights()
    threads(3)
    np.testing.assert_array_equal(weights(), alone)
    assert torch.get_num_threads() == 3


def test_several_threads_may_solve_at_once(threads):
    threads(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(weights, [Y[start:] for start in range(8)]))
    for start, x in enumerate(results):
        np.testing.assert_allclose(x, results[0][start:], atol=1e-13)


def solve_in_worker(_):
    torch.set_num_threads(2)
    return weights()[-1].tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_solve_after_the_parent_has(threads):
    threads(2)
    expected = weights()[-1].tolist()
    loader = DataLoader(range(2), num_workers=1, collate_fn=solve_in_worker, multiprocessing_context="fork")
    assert list(loader) == [expected] * 2


def test_a_second_process_compiles_nothing():
    weights()
    program = """
import numpy as np, quadroute as qr
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    qr.nnls(np.eye(3), np.ones((2, 3), np.float32), simplex=True)
assert not compilations.buffer
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("stack", "height", "size", "repeat"), [(1, 1, 1, 1), (3, 300, 37, 11), (1, 530, 161, 45)]
)
def test_products_match_numpy_on_ragged_shapes(threads, stack, height, size, repeat):
    threads(3)
    matrices, y = RNG.normal(size=(stack, height, size)), RNG.normal(size=(stack, repeat, height))
    A, b, squares = multiply(matrices, y.reshape(-1, height), gram=True)
    np.testing.assert_allclose(squares, np.square(y).sum(2).ravel())
    np.testing.assert_allclose(A, matrices.mT @ matrices, atol=1e-11)
    np.testing.assert_allclose(b, (y @ matrices).reshape(-1, size), atol=1e-11)


def test_no_kind_of_input_compiles_the_kernel_again():
    weights(Y[0])
    compiled = len(batch._solve_range.signatures)
    read_only = np.broadcast_to(Z, Z.shape)
    unaligned = np.frombuffer(bytearray(b"0" + Z.tobytes()), offset=1).reshape(Z.shape)
    for matrix in (read_only, unaligned, np.asfortranarray(Z), np.float32(Z), torch.tensor(Z)):
        qr.nnls(matrix, Y[:2], simplex=1, ridge=1, max_pivots=np.int32(99), start=read_only[0])
    assert len(batch._solve_range.signatures) == compiled
