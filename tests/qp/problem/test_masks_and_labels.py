"""What SciPy's users pass: frames, columns and masked arrays."""

from decimal import Decimal

import numpy as np
import pytest
import scipy.optimize
import torch

import quadroute as qr

pd = pytest.importorskip("pandas")

RNG = np.random.default_rng(0)
Z, Y = RNG.integers(0, 9, (7, 3)) * 1.0, RNG.integers(0, 9, 7) * 1.0
FRAME = pd.DataFrame(Z, list("mnopqrs"), list("abc"))
SERIES = pd.Series(Y, FRAME.index)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: (FRAME, SERIES),
        lambda: (FRAME, SERIES.to_frame("target")),
        lambda: (FRAME, pd.Series(Y)),
        lambda: (FRAME.convert_dtypes(), SERIES.convert_dtypes()),
        lambda: (FRAME.astype({"a": int, "b": bool, "c": "category"}), SERIES.astype(object)),
        lambda: (Z.astype(str), [Decimal(value) for value in Y]),
        lambda: (np.matrix(Z), np.matrix(Y).T),
        lambda: (Z.astype(np.longdouble), Y[:, None]),
        lambda: (np.ma.masked_invalid(Z), np.ma.masked_invalid(Y)),
        lambda: (torch.tensor(Z), SERIES.convert_dtypes()),
        lambda: (Z[:1], Y[:1]),
    ],
)
def test_whatever_scipy_takes_gives_scipys_fit(make):
    solution, (x, misfit) = qr.nnls(*make()), scipy.optimize.nnls(*make())
    assert solution.x.shape == x.shape and float(solution.misfit) == pytest.approx(misfit, abs=1e-12)


@pytest.mark.parametrize(
    "call",
    [
        lambda: qr.nnls(FRAME, SERIES[::-1]),
        lambda: qr.nnls(FRAME, SERIES[::-1].to_frame()),
        lambda: qr.nnls(FRAME, SERIES.rename(str.upper)),
        lambda: qr.nnls(pd.DataFrame(Z), pd.Series(Y).sort_values()),
        lambda: qr.nnls(FRAME, pd.DataFrame([Y, Y], columns=FRAME.index[::-1])),
        lambda: qr.nnls(FRAME, SERIES, B=pd.Series([1, 2, 3], list("cba")), c=2),
        lambda: qr.nnls(FRAME, SERIES, start=pd.Series([1, 2, 3], list("cba"))),
        lambda: qr.nnls(Z, Y, B=FRAME[:2], c=SERIES[1::-1]),
        lambda: qr.solve(FRAME.cov(), FRAME.mean()[::-1]),
        lambda: qr.solve(FRAME.cov()[::-1], np.ones(3)),
    ],
)
def test_labels_that_disagree_are_refused(call):
    with pytest.raises(ValueError, match=r"label their .* differently"):
        call()


def test_labels_that_agree_are_matched():
    A, b = FRAME.cov(), FRAME.mean()
    labelled = qr.solve(A, pd.DataFrame([b, b]), B=b, c=pd.DataFrame([[1.0], [2.0]]), start=b)
    plain = qr.solve(A.to_numpy(), b.to_numpy(), B=b.to_numpy(), c=[[1.0], [2.0]])
    np.testing.assert_allclose(labelled.x, plain.x)


@pytest.mark.parametrize("wrap", [np.ma.asarray, lambda rows: [rows, rows]])
@pytest.mark.parametrize("name", ["Z", "y", "B", "c", "start"])
def test_a_mask_is_refused(name, wrap):
    values = {"Z": Z, "y": Y, "B": Z[:1], "c": Y[:1], "start": Z[0]}
    values[name] = wrap(np.ma.masked_equal(values[name], values[name].flat[0]))
    with pytest.raises(ValueError, match=f"{name} has a mask"):
        qr.nnls(**values)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_missing_values_are_refused():
    with pytest.raises(ValueError, match="mask"):
        qr.nnls(torch.tensor(Z), torch.masked.masked_tensor(torch.tensor(Y), torch.arange(7) > 0))
    with pytest.raises(ValueError, match="real numbers"):
        qr.nnls(FRAME.convert_dtypes().shift(), SERIES)
