"""Inputs on which other solvers have been silently wrong, each with its exact answer or its error."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

import quadroute as qr
from tests.qp.problems import factor, planted

Z = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 2], [1, 0, 1]])
Y = np.array([4.0, 5, -1, 2])
X = np.array([75 / 41, 33 / 41, 0])


def assert_close(x, expected, rtol=1e-9):
    np.testing.assert_allclose(x, expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("unit", [1e-60, 1e-12, 1, 1e10, 1e60])
def test_units_do_not_matter(path, unit):
    assert_close(qr.nnls(Z * unit, Y * unit, method=path).x, X)
    assert_close(qr.nnls(Z, Y * unit, method=path).x, X * unit)


def test_the_answer_is_not_the_clipped_unconstrained_fit(path):
    assert np.abs(np.linalg.lstsq(Z, Y)[0].clip(0) - X).max() > 0.1
    assert_close(qr.nnls(Z, Y, method=path).x, X)


def test_every_variable_may_end_at_zero(path):
    assert not qr.nnls(Z, -Z.sum(1), method=path).x.any()
    assert not qr.solve(np.zeros((2, 2)), np.zeros(2), method=path).x.any()


@pytest.mark.parametrize("form", [np.asarray, aslinearoperator])
def test_float32_columns_of_very_different_scales(path, form):
    units = np.float32([1, 1e4, 1e8])
    x = qr.nnls(form(Z.astype(np.float32) * units), np.float32([4, 6, 5, 3]), method=path).x
    assert x.dtype == np.float32
    assert_close(x * units, [107 / 76, 72 / 76, 145 / 76], 1e-4)


def test_a_wide_matrix_with_zero_rows_has_a_modest_minimiser(path):
    wide = np.array([[0.0] * 6, [1, -1, 2, -3, 1, 0.5], [2, 1, -1, -1, -3, 0.25]])
    x = qr.nnls(wide, [1, 3, 1], method=path).x
    np.testing.assert_allclose(wide @ x, [0, 3, 1], atol=1e-9)
    assert x.max() < 20


def test_a_target_orthogonal_to_every_column_is_fitted_by_nothing(path):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(30, 9)))[0]
    assert qr.nnls(basis[:, :8] @ rng.normal(size=(8, 8)), basis[:, 8], method=path).x.max() < 1e-12


def test_layout_does_not_matter_and_inputs_are_never_written(path):
    for matrix in (np.asfortranarray(Z), np.repeat(Z, 2, 1)[:, ::2], Z[::-1].copy()[::-1], Z.astype(">f8")):
        y, start = np.repeat(Y, 2)[::2], np.array([1.0, -1, 3])
        for array in (matrix, y, start):
            array.flags.writeable = False
        assert_close(qr.nnls(matrix, y, start=start, ridge=1e-300, method=path).x, X)
    A, b, start = Z.T @ Z, Y @ Z, np.array([1.0, -1, 3])
    qr.solve(A, b, simplex=True, start=start, method=path)
    assert (A == Z.T @ Z).all() and (b == Y @ Z).all() and start.tolist() == [1, -1, 3]


@pytest.mark.parametrize(
    ("B", "c", "b", "expected"),
    [
        ([[1, 1, 1], [0, 0, 0]], [1, 0], [1, 0.5, -1], [0.75, 0.25, 0]),
        ([[1, 1, 1], [2, 2, 2], [1, 1, 1]], [1, 2, 1], [1, 0.5, -1], [0.75, 0.25, 0]),
        ([[1, 1, 1], [0, 1, 2]], [4, 5], [1, 5, -5], [0, 3, 1]),
        ([[1, 1, 1], [0, 1, 2]], [1, 1], [-1, 5, -1], [0, 1, 0]),
        ([[1, 1, 1], [0, 1, 2]], [1, 2], [9, 5, -5], [0, 0, 1]),
        ([[1, 1, 0]], [0], [1, 1, 1], [0, 0, 1]),
        ([[1, -1, 0]], [0], [3, -1, -np.inf], [1, 1, 0]),
        (np.zeros((0, 3)), np.zeros(0), [1, -1, 2], [1, 0, 2]),
    ],
)
def test_redundant_rows_lost_rank_and_single_feasible_points(path, B, c, b, expected):
    assert_close(qr.solve(np.eye(3), b, B=B, c=c, method=path).x, expected)


@pytest.mark.parametrize(
    ("b", "options"),
    [
        ([1, 0], {"B": [[1, 1], [1, 1]], "c": [1, 2]}),
        ([1, 0], {"B": [[1, 1], [1, 1]], "c": [1, 1 + 1e-8]}),
        ([1, 0], {"B": [[1, 1]], "c": [-1]}),
        ([1, 0], {"B": [[0, 0]], "c": [1e-30]}),
        ([1, 0], {"B": [[1, 2]], "c": [3], "simplex": True}),
        ([-np.inf, 0], {"B": [[1, 0]], "c": [1]}),
        ([-np.inf, -np.inf], {"simplex": True}),
    ],
)
def test_impossible_constraints_are_infeasible(path, b, options):
    with pytest.raises(qr.InfeasibleError):
        qr.solve(np.eye(2), b, method=path, **options)
    assert qr.solve(np.eye(2), b, method=path, check=False, **options).status == "infeasible"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_huge_and_masked_scores(path, dtype):
    b = np.array([[3e8, 3e8, 1e8], [0.75, 0.25, -np.inf], [0.75, 0.25, -1e30]], dtype)
    x = qr.solve(np.eye(3, dtype=dtype), b, simplex=True, method=path).x
    assert_close(x, [[0.5, 0.5, 0], [0.75, 0.25, 0], [0.75, 0.25, 0]], 1e-6)


def test_a_barely_negative_weight_is_exactly_zero(path):
    x = qr.solve(np.eye(3), [0.6 + 5e-9, 0.4, -5e-9], simplex=True, method=path).x
    assert_close(x, [0.6 + 2.5e-9, 0.4 - 2.5e-9, 0])


def test_a_problem_on_which_single_pivots_cycle(path):
    A = [[91, -2, -71, 37, 11], [-2, 44, 34, 28, -32], [-71, 34, 95, -7, -15]]
    A += [[37, 28, -7, 34, -16], [11, -32, -15, -16, 65]]
    x = qr.solve(A, [-14, 4, -10, 0, -25], simplex=True, method=path).x
    assert_close(x, np.array([0, 60, 0, 22, 25]) / 107)


def test_a_singular_gram_matrix_rounded_to_float32_still_has_a_minimum(method):
    rng = np.random.default_rng(0)
    wide, y = rng.normal(size=(60, 8, 16)).astype("f"), rng.normal(size=(60, 1, 8)).astype("f")
    solution = qr.solve(wide.mT @ wide, (y @ wide)[:, 0], method=method)
    assert_close(solution.objective, qr.nnls(wide, y[:, 0]).objective, 1e-3)


def test_linear_programs_and_zero_variance_portfolios(path):
    assert qr.solve(np.zeros((3, 3)), [1, 3, 2], simplex=True, method=path).x.tolist() == [0, 1, 0]
    returns = np.random.default_rng(0).normal(size=(5, 40))
    x = qr.solve(returns.T @ returns, np.zeros(40), simplex=True, method=path).x
    assert np.abs(returns @ x).max() < 1e-10


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", range(6))
def test_nan_and_infinity_are_named(path, bad, place):
    arrays = [np.eye(3), np.ones(3), np.eye(3), np.ones(3), np.ones((1, 3)), np.ones(1)]
    arrays[place].flat[min(1, arrays[place].size - 1)] = -bad if place == 3 else bad
    A, b, matrix, y, B, c = arrays
    with pytest.raises(ValueError, match="NaN or infinity"):
        qr.solve(A, b, B=B, c=c, method=path)
        qr.nnls(matrix, y, method=path)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, aslinearoperator])
def test_asymmetry_and_negative_curvature_are_named(path, form):
    with pytest.raises(ValueError, match="not symmetric"):
        qr.solve(form(np.array([[2.0, 1], [0, 2]])), [1, 1], method=path)
    with pytest.raises(ValueError, match="semidefinite"):
        qr.solve(form(np.array([[1.0, -2], [-2, 1]])), [1, 1], method=path)


def test_the_direct_path_finds_negative_curvature_that_no_pivot_meets():
    with pytest.raises(qr.SolveError, match="semidefinite"):
        qr.solve([[1, 0, 0], [0, 1, 2], [0, 2, 1]], [1, -1, -1])


@pytest.mark.parametrize("seed", range(12))
def test_no_minimum_is_named(path, seed):
    rng = np.random.default_rng(seed)
    size = 2 + seed
    ray = rng.random(size) * (rng.random(size) < 0.7) + np.eye(size)[0]
    flatten = np.eye(size) - np.outer(ray, ray) / (ray @ ray)
    matrix, b = factor(rng, size, size, 100) @ flatten, flatten @ rng.normal(size=size) + 0.1 * ray
    options = {"B": rng.normal(size=size) @ flatten, "c": 0.0} if seed % 3 == 2 else {}
    if ray[1:].any():
        with pytest.raises(qr.SolveError, match="no minimum"):
            qr.solve(matrix.T @ matrix, b, method=path, **options)
    with pytest.raises(qr.SolveError, match="no minimum"):
        qr.solve(np.diag([1.0, 0]), [1, 10.0 ** (2 - seed)], method=path)


def test_limits_are_reported_and_never_passed_off_as_optimal(path):
    case = planted(0, 40, 20, condition=1e6)
    with pytest.raises(qr.SolveError, match="max_pivots"):
        case.solve(method=path, max_pivots=1)
    stopped = case.solve(method=path, max_pivots=1, check=False)
    assert stopped.status == "pivot_limit" and stopped.residual > 1e-10
    assert stopped.x.min() >= 0 and stopped.x.sum() == pytest.approx(1)
    with pytest.raises(qr.SolveError, match="raise tol"):
        case.solve(method=path, tol=1e-25)


def test_one_bad_problem_leaves_the_rest_of_its_batch_alone(path):
    y = np.stack([Y, Y * np.nan, Y])
    with pytest.raises(ValueError, match=r"problem 1 \(1 of 3"):
        qr.nnls(Z, y, method=path)
    solution = qr.nnls(Z, y, method=path, check=False)
    assert solution.status.tolist() == ["optimal", "not_finite", "optimal"]
    assert_close(solution.x[::2], [X, X])
