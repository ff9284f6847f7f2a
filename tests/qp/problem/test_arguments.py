"""Every form of input, broadcasting, options and the errors for malformed calls."""

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import quadroute as qr
from tests.qp.problems import factor, planted

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def operator(matrix):
    return qr.Operator(lambda x: x @ matrix.T, matrix.shape, rmatvec=lambda r: r @ matrix)


@pytest.fixture
def fit():
    rng = np.random.default_rng(0)
    Z, y = rng.normal(size=(20, 12)) * (rng.random((20, 12)) < 0.6), rng.normal(size=(3, 20))
    A = Z.T @ Z + 0.1 * np.eye(12)
    return Z, y, A, qr.solve(A, y @ Z, simplex=True)


@pytest.mark.parametrize("method", ["auto", "direct", "cg"])
@pytest.mark.parametrize("form", [np.ndarray.tolist, sparse.csr_array, sparse.coo_matrix, aslinearoperator])
def test_scipy_forms_agree(fit, form, method):
    Z, y, A, expected = fit
    for solution in (
        qr.solve(form(A), y @ Z, simplex=True, method=method),
        qr.nnls(form(Z), y, ridge=0.1, simplex=True, method=method),
    ):
        assert isinstance(solution.x, np.ndarray)
        for name in ("x", "objective", "multipliers"):
            np.testing.assert_allclose(getattr(solution, name), getattr(expected, name), atol=1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", [torch.clone, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, operator])
def test_torch_forms_agree_and_keep_device_and_dtype(fit, form, method, dtype, device):
    Z, y, A, expected = (torch.tensor(a, dtype=dtype, device=device) for a in (*fit[:3], fit[3].x))
    ones = torch.ones(1, 12, device=device)
    for solution in (
        qr.solve(form(A), y @ Z, simplex=True, method=method),
        qr.nnls(form(Z), y, ridge=0.1, simplex=True, method=method),
        qr.solve(form(A), y @ Z, B=2 * ones, c=2.0, method=method),
    ):
        torch.testing.assert_close(
            solution.x, expected, atol=1e-4 if dtype == torch.float32 else 1e-8, rtol=0
        )
        assert solution.solved.all() and solution.pivots.device == expected.device


def test_half_precision_is_solved_in_float32_even_under_autocast(device, method):
    A, b = torch.eye(3, device=device).bfloat16(), torch.tensor([0.75, 0.5, -1], device=device).bfloat16()
    with torch.autocast(device.type, torch.bfloat16):
        x = qr.solve(A, b, simplex=True, method=method).x
    torch.testing.assert_close(x.cpu(), torch.tensor([0.625, 0.375, 0]))


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("matrices", "vectors", "rows"),
    [((), (2, 3), ()), ((2, 1), (3,), (3,)), ((3,), (2, 1), (2, 1)), ((2, 3), (), ())],
)
def test_leading_axes_broadcast(method, wrap, matrices, vectors, rows):
    rng = np.random.default_rng(0)
    Z, y, B = rng.normal(size=(*matrices, 7, 5)), rng.normal(size=(*vectors, 7)), rng.random((*rows, 1, 5))
    solution = qr.nnls(wrap(Z), wrap(y), simplex=True, B=wrap(B), c=wrap(B.mean(-1)), method=method)
    assert solution.x.shape == (2, 3, 5) and solution.multipliers.shape == (2, 3, 2)
    assert solution.status.shape == solution.condition.shape == solution.matvecs.shape == (2, 3)
    Z, y, B = (
        np.broadcast_to(Z, (2, 3, 7, 5)),
        np.broadcast_to(y, (2, 3, 7)),
        np.broadcast_to(B, (2, 3, 1, 5)),
    )
    for at in np.ndindex(2, 3):
        alone = qr.nnls(Z[at], y[at], simplex=True, B=B[at], c=B[at].mean(-1))
        np.testing.assert_allclose(solution.x[at], alone.x, atol=1e-8)
        assert float(solution.condition[at]) == pytest.approx(np.linalg.cond(Z[at]) ** 2)


def test_empty_batches_and_empty_data(method):
    for A in (np.eye(3), np.zeros((0, 3, 3))):
        assert qr.solve(A, np.zeros((0, 3)), simplex=True, method=method).x.shape == (0, 3)
    x = qr.nnls(np.zeros((0, 2)), np.zeros(0), ridge=1.0, simplex=True, method=method).x
    np.testing.assert_allclose(x, [0.5, 0.5])


@pytest.mark.parametrize("kind", ["bounds", "simplex", "general"])
def test_any_start_gives_the_same_answer(path, kind):
    case, rng = planted(1, 12, 7, kind), np.random.default_rng(0)
    for start in (case.x, np.zeros(12), rng.normal(size=12), 1e9 * rng.random(12), np.full(12, np.nan)):
        np.testing.assert_allclose(case.solve(start=start, method=path).x, case.x, atol=1e-8)
    assert case.solve(start=case.x, method=path).pivots == 0


def test_a_start_too_large_to_square_is_no_proof_of_a_ray(method):
    case = planted(1, 12, 7, "bounds")
    np.testing.assert_allclose(case.solve(start=np.full(12, 1e300), method=method).x, case.x, atol=1e-8)


def test_a_batch_with_equalities_starts_from_its_neighbour(method):
    rng, A = np.random.default_rng(0), planted(0, 12, 7).A
    B = rng.random((2, 12))
    b, c = rng.normal(size=(40, 12)) / 20, rng.dirichlet(np.ones(12), 40) @ B.T
    first, cold = (qr.solve(A, b, B=B, c=factor * c, method=method) for factor in (1, 1.01))
    warm = qr.solve(A, b, B=B, c=1.01 * c, method=method, start=first)
    np.testing.assert_allclose(warm.x, cold.x, atol=1e-8)
    assert warm.pivots.sum() < cold.pivots.sum() / 4


def test_one_number_serves_all_rows_of_c():
    x = qr.solve(np.eye(3), np.zeros(3), B=[[1, 1, 0], [0, 0, 2]], c=1).x
    np.testing.assert_allclose(x, [0.5, 0.5, 0.5])


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_float32_operator_is_solved_though_its_square_is_out_of_range(scale):
    Z, y = torch.randn(9, 4), torch.randn(9)
    torch.testing.assert_close(qr.nnls(operator(scale * Z), scale * y).x, qr.nnls(Z, y).x)


def test_an_answer_too_large_for_float32_is_not_blamed_on_the_input(method):
    with pytest.raises(qr.SolveError, match="float64"):
        qr.solve(1e-25 * torch.eye(3), torch.full((3,), 1e25), method=method)


@pytest.mark.parametrize("condition", [1e1, 1e4, 1e8])
def test_condition_is_estimated_when_asked_for(condition):
    Z = factor(np.random.default_rng(0), 100, 100, condition)
    assert qr.nnls(Z, np.ones(100)).condition == pytest.approx(condition, rel=1e-3)
    assert qr.solve(np.ones((3, 3)), np.ones(3)).condition == np.inf
    assert qr.solve(np.eye(30), np.ones(30)).condition == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"A": np.ones((2, 3))}, "square"),
        ({"A": np.ones(3)}, "must be a matrix"),
        ({"A": np.ones((0, 0)), "b": np.ones(0)}, "at least one column"),
        ({"A": np.eye(3) * 1j}, "real"),
        ({"A": None}, "real"),
        ({"b": ["a", "b", "c"]}, "real"),
        ({"b": np.ones((3, 2))}, "leading axes"),
        ({"A": np.ones((2, 3, 3)), "b": np.ones((4, 3))}, "broadcast"),
        ({"B": np.ones((1, 3))}, "together"),
        ({"B": np.ones((1, 4)), "c": [1]}, "B must be"),
        ({"B": np.ones((3000, 3)), "c": np.ones(3000)}, "limit"),
        ({"B": np.ones(3), "c": [1, 2]}, r"c\[:, None\]"),
        ({"B": sparse.eye(10**6), "c": 1}, "limit"),
        ({"A": np.broadcast_to(np.float32(1), (10**6, 10**6)), "method": "direct"}, "up to 16,384"),
        ({"A": np.negative}, "Operator"),
        ({"b": torch.ones(3).to_sparse()}, "may be sparse"),
        ({"start": np.ones(2)}, "start"),
        ({"method": "qr"}, "method"),
        ({"tol": 0}, "tol"),
        ({"max_pivots": 1.5}, "max_pivots"),
        ({"preconditioner": "ilu"}, "preconditioner"),
        ({"preconditioner": np.eye(2)}, "preconditioner"),
        ({"A": qr.Operator(lambda x: x[:, :2], (3, 3))}, "matvec must map"),
        ({"A": sparse.eye(20_000), "b": np.ones(20_000), "method": "direct"}, "up to 16,384"),
    ],
)
def test_malformed_calls_name_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        qr.solve(**{"A": np.eye(3), "b": np.ones(3)} | arguments)


def test_least_squares_needs_a_transpose_and_a_nonnegative_ridge():
    for ridge in (-1, np.ones(2), torch.ones((), requires_grad=True)):
        with pytest.raises(ValueError, match="ridge"):
            qr.nnls(np.eye(2), np.ones(2), ridge=ridge)
    with pytest.raises(ValueError, match="transpose"):
        qr.nnls(qr.Operator(lambda x: x, (2, 2)), torch.ones(2))
    with pytest.raises(ValueError, match="transpose"):
        qr.nnls(LinearOperator((2, 2), lambda x: x), np.ones(2))


@pytest.mark.parametrize("method", ["direct", "cg"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_column_that_underflows_counts_as_zero_unless_all_do(method, form):
    Z = np.random.default_rng(0).random((9, 3))
    y = Z[:, :2].sum(1)
    for scale in (0, 1e-155, 1e-162, 1e-200):
        np.testing.assert_allclose(qr.nnls(form(Z * [1, 1, scale]), y, method=method).x, [1, 1, 0], atol=1e-8)
    assert not qr.nnls(form(Z * 0), y, method=method).x.any()
    with pytest.raises(ValueError, match="underflows"):
        qr.nnls(form(Z * 1e-170), y * 1e-170, method=method)


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor])
def test_a_complex_sparse_matrix_is_refused(wrap):
    with pytest.raises(ValueError, match="real numbers, got complex"):
        qr.nnls(sparse.csr_array(np.eye(2) + 1j), wrap(np.ones(2)))


def test_only_the_matrix_may_be_an_operator():
    with pytest.raises(ValueError, match="B cannot be an Operator"):
        qr.solve(torch.eye(2), torch.ones(2), B=operator(torch.ones(1, 2)), c=1)


def test_a_preconditioner_may_be_a_list():
    assert qr.solve(np.eye(2), [1, 2], preconditioner=[[1, 0], [0, 1]]).x == pytest.approx([1, 2])


@pytest.mark.parametrize("simplex", [False, True])
def test_a_fit_to_no_observations_is_any_feasible_point(method, simplex):
    solution = qr.nnls(np.zeros((0, 3)), np.zeros(0), simplex=simplex, method=method)
    assert solution.misfit == 0 and solution.x.sum() == pytest.approx(float(simplex))
