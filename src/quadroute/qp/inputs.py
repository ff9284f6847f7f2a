"""Check a call's arguments, and flatten their batch axes into one."""

from math import inf, prod
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.matrices import Operator, is_implicit
from quadroute.qp.precision import DOUBLE_TOL, SINGLE_TOL
from quadroute.qp.records import Batch, Settings

MAX_DIRECT_SIZE, MAX_EQUALITIES = 16_384, 2_048


class Options(NamedTuple):
    """As the caller gave them. `check_settings` makes `Settings` of them."""

    simplex: bool
    gram: bool
    ridge: float
    method: str
    tol: float | None
    max_pivots: int | None
    preconditioner: Any
    check: bool


def check_limits(matrix: Any, B: Any, method: str) -> None:
    """This comes first, since converting an input that is too large could take all the memory."""
    if method == "direct" and (size := (1, *np.shape(matrix))[-1]) > MAX_DIRECT_SIZE:
        raise ValueError(f'method="direct" takes up to {MAX_DIRECT_SIZE:,} variables, got {size:,}; use "cg"')
    if B is not None and (rows := (1, 1, *np.shape(B))[-2]) > MAX_EQUALITIES:
        raise ValueError(f"B has {rows:,} rows; the limit is {MAX_EQUALITIES:,}")


def check_settings(options: Options, single: bool, *, has_rows: bool) -> Settings:
    simplex, gram, ridge, method, tol, max_pivots, preconditioner, check = options
    if method not in ("auto", "direct", "cg"):
        raise ValueError(f'method must be "auto", "direct" or "cg", got {method!r}')
    if type(ridge) is not float and (np.ndim(ridge) or getattr(ridge, "requires_grad", False)):
        raise ValueError("ridge must be one number, with no gradient; for more, add rows to Z and zeros to y")
    if not 0 <= ridge < inf:
        raise ValueError(f"ridge must be finite and at least 0, got {ridge}")
    if tol is None:
        tol = SINGLE_TOL if single else DOUBLE_TOL
    elif not 0 < tol < 1:
        raise ValueError(f"tol is relative and must lie between 0 and 1, got {tol}")
    if max_pivots is not None and not (isinstance(max_pivots, Integral) and 0 <= max_pivots < 2**31):
        raise ValueError(f"max_pivots must be a whole number from 0 to 2**31 - 1, got {max_pivots}")
    if preconditioner is None:
        preconditioner = "none"
    elif not isinstance(preconditioner, str):
        method = "cg" if method == "auto" else method
    elif preconditioner not in ("auto", "jacobi", "none"):
        raise ValueError(
            f'preconditioner must be "auto", "jacobi", None or an inverse, got {preconditioner!r}'
        )
    simplex = bool(simplex) and not has_rows
    return Settings(
        simplex, gram, float(ridge), single, method, float(tol), max_pivots, preconditioner, check
    )


def convert(matrix: Any, vector: Any, B: Any, c: Any, start: Any) -> tuple[list[Any], bool]:
    """All tensors if any is one, otherwise float64 arrays. Also says whether the answer is to be float32."""
    if matrix is None or vector is None:
        raise ValueError("the matrix and the vector must be real numbers, got None")
    if (B is None) != (c is None):
        raise ValueError("B and c go together: pass both or neither")
    if B is not None and is_implicit(B):
        B = B.to_dense() if isinstance(B, Tensor) else (B.T @ np.eye(B.shape[0])).T
    values = [matrix, vector, B, c, start]
    device = None
    for value in values:
        if isinstance(value, Tensor):
            if device not in (None, value.device):
                raise ValueError(f"the inputs must share a device, got {device} and {value.device}")
            device = value.device
    if device is not None or isinstance(matrix, Operator):
        return _to_tensors(values, device)
    single = True
    for place, value in enumerate(values):
        if value is not None:
            if type(value) is not np.ndarray and not (place == 0 and is_implicit(value)):
                value = np.asarray(value)
            dtype = value.dtype
            if dtype.kind not in "fiub":
                raise _not_real(dtype)
            single &= place > 1 or dtype.char in "ef"
            values[place] = value.astype(np.float64, copy=False) if type(value) is np.ndarray else value
    return values, single


def _to_tensors(values: list[Any], device: torch.device | None) -> tuple[list[Any], bool]:
    single = True
    for place, value in enumerate(values):
        if value is None or (place == 0 and not isinstance(value, Tensor) and is_implicit(value)):
            continue
        if not isinstance(value, Tensor):
            value = values[place] = torch.as_tensor(np.array(value), device=device)
        if value.is_complex() or (place and is_implicit(value)):
            raise _not_real(value.dtype if value.is_complex() else value.layout)
        single &= place > 1 or (value.is_floating_point() and value.dtype != torch.float64)
    dtype = torch.float32 if single else torch.float64
    values[:2] = [value.to(dtype) if isinstance(value, Tensor) else value for value in values[:2]]
    return values, single


def _not_real(kind: object) -> ValueError:
    return ValueError(
        f"the inputs must be arrays of real numbers, got {kind}; only A, Z and B may be sparse, and a "
        "function goes in an Operator or a LinearOperator"
    )


def flatten(values: list[Any], gram: bool, *, with_sum: bool) -> tuple[Batch, tuple[int, ...]]:
    """The flat batch, and the shape that its leading axes broadcast to."""
    matrix, vector, B, c, start = values
    xp: Any = torch if isinstance(vector, Tensor) else np
    size = _check_shapes(matrix, vector, gram)
    shape = tuple(vector.shape[:-1])
    if len(matrix.shape) > 2 or B is not None or start is not None:
        leading = [shape, matrix.shape[:-2]]
        if B is not None:
            B, c = _equalities(xp, B, c, size, with_sum)
            leading += [B.shape[:-2], c.shape[:-1]]
        if start is not None:
            if start.ndim < 1 or start.shape[-1] != size:
                raise ValueError(f"start must have shape (..., {size}), got {tuple(start.shape)}")
            leading.append(start.shape[:-1])
        shape = _broadcast(leading)
    if B is not None:
        B, c = _stack(xp, B, shape), _rows(xp, c, shape)
    if isinstance(matrix, np.ndarray) or not is_implicit(matrix):
        matrix = _stack(xp, matrix, shape)
    elif len(matrix.shape) > 2:
        raise ValueError(f"a sparse matrix or an operator cannot be batched, got shape {tuple(matrix.shape)}")
    start = None if start is None else _rows(xp, start, shape)
    return Batch(matrix, _rows(xp, vector, shape), B, c, start), shape


def _check_shapes(matrix: Any, vector: Any, gram: bool) -> int:
    name, other = ("Z", "y") if gram else ("A", "b")
    shape = matrix.shape
    if len(shape) < 2 or shape[-1] == 0:
        raise ValueError(f"{name} must be a matrix with at least one column, got shape {tuple(shape)}")
    if not gram and shape[-1] != shape[-2]:
        raise ValueError(f"A must be square, got shape {tuple(shape)}; nnls takes a rectangular Z")
    if vector.ndim < 1 or vector.shape[-1] != shape[-2]:
        raise ValueError(
            f"{other} must have shape (..., {shape[-2]}) to match {name} of {tuple(shape)}, got "
            f"{tuple(vector.shape)}; a batch goes on the leading axes"
        )
    return shape[-1]


def _equalities(xp: Any, B: Any, c: Any, size: int, with_sum: bool) -> tuple[Any, Any]:
    if B.ndim == 1:
        B = B[None]
    if c.ndim == 0 and B.ndim > 1:
        c = xp.broadcast_to(c, B.shape[-2:-1])
    if B.ndim < 2 or B.shape[-1] != size or c.shape[-1] != B.shape[-2]:
        raise ValueError(
            f"B must be (..., m, {size}) and c (..., m), got {tuple(B.shape)} and {tuple(c.shape)}; "
            "for many values of one row, pass c[:, None]"
        )
    if with_sum:
        B = xp.concatenate([xp.ones((*B.shape[:-2], 1, size), dtype=B.dtype, device=B.device), B], -2)
        c = xp.concatenate([xp.ones((*c.shape[:-1], 1), dtype=c.dtype, device=c.device), c], -1)
    return B, c


def _broadcast(shapes: list[Any]) -> tuple[int, ...]:
    """As NumPy's, but it raises the same error for tensors and takes the symbolic sizes of torch.compile."""
    result = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != result[axis] and shape[axis] != 1:
                raise ValueError(f"the batch shapes {[tuple(shape) for shape in shapes]} do not broadcast")
    return tuple(result)


def _rows(xp: Any, vector: Any, shape: tuple[int, ...]) -> Any:
    if vector.shape[:-1] != shape:
        vector = xp.broadcast_to(vector, (*shape, vector.shape[-1]))
    return vector if len(shape) == 1 else vector.reshape(prod(shape), vector.shape[-1])


def _stack(xp: Any, matrix: Any, shape: tuple[int, ...]) -> Any:
    """Matrices are not copied along the trailing batch axes that share them."""
    if matrix.ndim == 2:
        return matrix[None]
    own, core = (1,) * (len(shape) + 2 - matrix.ndim) + tuple(matrix.shape[:-2]), tuple(matrix.shape[-2:])
    axes = len(shape)
    while axes and own[axes - 1] == 1:
        axes -= 1
    if own[:axes] != shape[:axes]:
        matrix = xp.broadcast_to(matrix.reshape(*own[:axes], *core), (*shape[:axes], *core))
    return matrix.reshape(prod(shape[:axes]), *core)
