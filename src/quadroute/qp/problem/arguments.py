"""Check a call's arguments, and flatten their batch axes into one."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quadroute.qp.problem.masks_and_labels import check_labels, refuse_mask
from quadroute.qp.problem.matrices import Operator, is_implicit
from quadroute.qp.problem.settings import Settings, check_settings

MAX_DIRECT_SIZE, MAX_EQUALITIES = 16_384, 2_048
_PLAIN = (np.ndarray, Tensor, type(None))


class Arguments(NamedTuple):
    """A flat batch, still in the caller's arrays or tensors, which autograd may be following."""

    matrix: Any  # (K, rows, n), or one sparse matrix or operator
    vector: Any  # (count, rows)
    B: Any = None  # (K, m, n); it includes the row of ones if there is also a simplex
    c: Any = None  # (count, m)
    start: Any = None  # (count, n)

    @property
    def is_dense(self) -> bool:
        return len(self.matrix.shape) == 3


def read_call(
    values: list[Any], settings: Settings, tol: float | None
) -> tuple[Arguments, Settings, tuple[int, ...]]:
    """From the matrix, the vector, B, c and the start. Also returns the shape of the batch."""
    _check_presence(values, settings.method)
    if any(type(value) not in _PLAIN for value in values):
        names = ("Z", "y", "B", "c", "start") if settings.gram else ("A", "b", "B", "c", "start")
        named = dict(zip(names, values, strict=True))
        check_labels(named)
        values = [_without_wrapping(name, value) for name, value in named.items()]
    has_torch = any(isinstance(value, Tensor | Operator) for value in values)
    coarse, single = _to_tensors(values) if has_torch else _check_arrays(values)
    settings = check_settings(settings, tol, single=single, coarse=coarse)
    with_sum = settings.simplex and values[2] is not None
    arguments, shape = _flatten(values, settings.gram, with_sum=with_sum)
    return arguments, settings._replace(simplex=False) if with_sum else settings, shape


def _check_presence(values: list[Any], method: str) -> None:
    """The limits come first, since converting an input that is too large could take all the memory."""
    matrix, vector, B, c, _ = values
    if matrix is None or vector is None:
        raise _not_real(None)
    if (B is None) != (c is None):
        raise ValueError("B and c go together: pass both or neither")
    if method == "direct" and (size := (1, *np.shape(matrix))[-1]) > MAX_DIRECT_SIZE:
        raise ValueError(f'method="direct" takes up to {MAX_DIRECT_SIZE:,} variables, got {size:,}; use "cg"')
    if B is not None and (rows := (1, 1, *np.shape(B))[-2]) > MAX_EQUALITIES:
        raise ValueError(f"B has {rows:,} rows; the limit is {MAX_EQUALITIES:,}")


def _without_wrapping(name: str, value: Any) -> Any:
    """An array for a list, a frame or the like. Tensors, and a sparse or implicit A or Z, stay."""
    if type(value) in _PLAIN:
        return value
    refuse_mask(name, value)
    if isinstance(value, Tensor) or (name in ("A", "Z") and is_implicit(value)):
        return value
    if isinstance(value, Operator):
        raise ValueError(f"{name} cannot be an Operator, as only A and Z can; pass its entries")
    return (value.T @ np.eye(value.shape[0])).T if name == "B" and is_implicit(value) else np.asarray(value)


def _as_real(array: Any) -> Any:
    """Frames of mixed or nullable columns give arrays of objects, which SciPy's nnls takes too."""
    if array.dtype.kind in "fiub":
        return array
    if array.dtype.kind == "c":
        raise _not_real(array.dtype)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise _not_real(f"{array.dtype} ({error})") from error


def _check_arrays(values: list[Any]) -> tuple[bool, bool]:
    """Says whether the matrix is float32 or narrower, and whether the vector is too."""
    values[:] = [None if value is None else _as_real(value) for value in values]
    coarse = values[0].dtype.char in "ef"
    return coarse, coarse and values[1].dtype.char in "ef"


def _to_tensors(values: list[Any]) -> tuple[bool, bool]:
    """As `_check_arrays`, and makes tensors of the arrays. The matrix and the vector get x's dtype."""
    devices = [value.device for value in values if isinstance(value, Tensor)] or [torch.device("cpu")]
    if any(device != devices[0] for device in devices):
        raise ValueError(f"the inputs must share a device, got {', '.join(map(str, devices))}")
    widest = torch.float32 if devices[0].type == "mps" else torch.float64
    for place, value in enumerate(values):
        if isinstance(value, np.ndarray):
            dtype = torch.float32 if value.dtype.char in "ef" else widest
            values[place] = torch.tensor(np.array(_as_real(value), float), dtype=dtype, device=devices[0])
        elif isinstance(value, Tensor):
            if value.is_complex() or (place not in (0, 2) and is_implicit(value)):
                raise _not_real(value.dtype if value.is_complex() else value.layout)
        elif not isinstance(value, Operator | None):
            values[place] = _as_real(value)
    if values[2] is not None and is_implicit(values[2]):
        values[2] = values[2].to_dense()
    pair = [value for value in values[:2] if isinstance(value, Tensor)]
    narrow = [widest == torch.float32 or (t.is_floating_point() and t.dtype != widest) for t in pair]
    dtype = torch.float32 if all(narrow) else torch.float64
    values[:2] = [value.to(dtype) if isinstance(value, Tensor) else value for value in values[:2]]
    return narrow[0], all(narrow)


def _not_real(kind: object) -> ValueError:
    return ValueError(
        f"the inputs must be arrays of real numbers, got {kind}; only A, Z and B may be sparse, and a "
        "function goes in an Operator or a LinearOperator"
    )


def _flatten(values: list[Any], gram: bool, *, with_sum: bool) -> tuple[Arguments, tuple[int, ...]]:
    matrix, vector, B, c, start = values
    xp: Any = torch if isinstance(vector, Tensor) else np
    if len(matrix.shape) > 1 and matrix.shape[-2] != 1 and vector.shape[-2:] == (matrix.shape[-2], 1):
        vector = vector[..., 0]  # A column, which could not be a batch.
    size = _check_shapes(matrix, vector, gram)
    leading = [vector.shape[:-1], matrix.shape[:-2]]
    if B is not None:
        B, c = _equalities(xp, B, c, size, with_sum)
        leading += [B.shape[:-2], c.shape[:-1]]
    if start is not None:
        if start.ndim < 1 or start.shape[-1] != size:
            raise ValueError(f"start must have shape (..., {size}), got {tuple(start.shape)}")
        leading.append(start.shape[:-1])
    shape = _broadcast(leading) if any(leading[1:]) else tuple(leading[0])
    if B is not None:
        B, c = _stack(xp, B, shape), _rows(xp, c, shape)
    if isinstance(matrix, np.ndarray) or not is_implicit(matrix):
        matrix = _stack(xp, matrix, shape)
    elif len(matrix.shape) > 2:
        raise ValueError(f"a sparse matrix or an operator cannot be batched, got shape {tuple(matrix.shape)}")
    start = None if start is None else _rows(xp, start, shape)
    return Arguments(matrix, _rows(xp, vector, shape), B, c, start), shape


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
