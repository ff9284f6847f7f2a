"""Form Z'Z and Z'y on the kernel's own threads.

After a BLAS call, BLAS's threads spin for longer than most batches take, and halve the kernel's speed.
Its pool also ignores `torch.set_num_threads`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quadroute.qp.hessian import Hessian
from quadroute.qp.kernel.compiling import REAL, STACK, TABLE, WHOLE, compile_kernel
from quadroute.qp.kernel.vectors import address, broadcast, step
from quadroute.qp.matrices import as_tensor
from quadroute.qp.records import Settings
from quadroute.runtime.threads import parallel_for

# A tile of sums fills most of the vector registers. ROWS divides COLUMNS.
_ROWS, _COLUMNS = (8, 16) if binding.get_host_cpu_features().get("avx512f") else (4, 8)
_DEPTH = 256
_THREAD_WORK = 2_000_000


@intrinsic
def _add_tile(context: Any, out: Any, stride: Any, left: Any, steps: Any, panel: Any, depth: Any) -> Any:
    """out[i, :] += the sum over k of left[i * steps[0] + k * steps[1]] * panel[k, :], all in registers."""
    vector = ir.VectorType(ir.DoubleType(), _COLUMNS)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out, stride, left, steps, panel, depth = values
        down, along = cgutils.unpack_tuple(builder, steps)

        def at(pointer: Any, index: Any, step: Any) -> Any:
            return builder.gep(pointer, [builder.mul(index, step)])

        def row(pointer: Any, index: Any, step: Any) -> Any:
            return builder.bitcast(at(pointer, index, step), vector.as_pointer())

        rows = [depth.type(i) for i in range(_ROWS)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in rows]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(row(panel, loop.index, depth.type(_COLUMNS)), align=8)
            for i, total in zip(rows, sums, strict=True):
                factor = broadcast(builder, builder.load(at(at(left, loop.index, along), i, down)), _COLUMNS)
                product = builder.fmul(factor, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for i, total in zip(rows, sums, strict=True):
            place = row(out, i, stride)
            builder.store(builder.fadd(builder.load(place, align=8), builder.load(total)), place, align=8)

    return types.void(out, types.int64, left, types.UniTuple(types.int64, 2), panel, types.int64), emit


@step
def _pack(panels: Any, Z: Any, depth: int, size: int) -> None:
    """Copy rows of Z into panels of COLUMNS columns, each contiguous and padded with zeros."""
    whole = size - size % _COLUMNS
    for k in range(depth):
        for first in range(0, whole, _COLUMNS):
            for j in range(_COLUMNS):
                panels[first * depth + k * _COLUMNS + j] = Z[k * size + first + j]
        if whole < size:
            for j in range(_COLUMNS):
                panels[whole * depth + k * _COLUMNS + j] = (
                    Z[k * size + whole + j] if whole + j < size else 0.0
                )


@step
def _add_rows(
    out: Any, rows: int, width: int, size: int, left: Any, steps: Any, panels: Any, depth: int
) -> None:
    """Add to the first `width` columns of some rows. A ragged tile goes by way of the spare one."""
    spare = address(panels, -_ROWS * _COLUMNS)
    for first in range(0, width, _COLUMNS):
        panel = address(panels, first * depth)
        if rows == _ROWS and first + _COLUMNS <= size:
            _add_tile(address(out, first), size, left, steps, panel, depth)
            continue
        for j in range(_ROWS * _COLUMNS):
            spare[j] = 0.0
        _add_tile(spare, _COLUMNS, left, steps, panel, depth)
        for i in range(rows):
            for j in range(min(_COLUMNS, size - first)):
                out[i * size + first + j] += spare[i * _COLUMNS + j]


@step
def _add_gram(A: Any, size: int, panels: Any, depth: int, part: int, parts: int) -> None:
    """The lower triangle, in interleaved blocks of rows so that the parts are equally long."""
    for i in range(part * _ROWS, size, parts * _ROWS):
        left, rows = address(panels, (i - i % _COLUMNS) * depth + i % _COLUMNS), min(_ROWS, size - i)
        _add_rows(address(A, i * size), rows, i + rows, size, left, (1, _COLUMNS), panels, depth)


@step
def _add_images(b: Any, y: Any, count: int, height: int, size: int, panels: Any, depth: int) -> None:
    i = 0
    while i < count:
        # A last, short block repeats one row, so as not to read past the end of y.
        rows, down = (_ROWS, height) if i + _ROWS <= count else (1, 0)
        _add_rows(address(b, i * size), rows, size, size, address(y, i * height), (down, 1), panels, depth)
        i += rows


def _product_range(first: int, last: int, Z: Any, y: Any, A: Any, b: Any, memory: Any, parts: int) -> None:
    """Each item is one part of one matrix's work. `A` or `b` may be empty, if it is not wanted."""
    (stack, height, size), repeat = Z.shape, len(y) // len(Z)
    panels = address(memory, _ROWS * _COLUMNS + -(np.int64(memory.ctypes.data) // 8) % 8)
    for item in range(first, last):
        matrix, part = item // parts, item % parts
        begin, end = (
            matrix * repeat + repeat * part // parts,
            matrix * repeat + repeat * (part + 1) // parts,
        )
        for top in range(0, height, _DEPTH):
            depth = min(_DEPTH, height - top)
            _pack(panels, address(Z, (matrix * height + top) * size), depth, size)
            if len(A) == stack:
                _add_gram(address(A, matrix * size * size), size, panels, depth, part, parts)
            rows = address(y, begin * height + top)
            _add_images(address(b, begin * size), rows, end - begin, height, size, panels, depth)
        if len(A) == stack:
            _mirror(address(A, matrix * size * size), size, part, parts)


@step
def _mirror(A: Any, size: int, part: int, parts: int) -> None:
    """Copy this part's rows to the upper triangle. The tiles on the diagonal were computed whole."""
    for i in range(part * _ROWS, size, parts * _ROWS):
        for j in range(i - i % _COLUMNS):
            for row in range(i, min(i + _ROWS, size)):
                A[j * size + row] = A[row * size + j]


@cache
def _compiled() -> Callable[..., None]:
    return compile_kernel(
        _product_range, WHOLE, WHOLE, STACK, TABLE, REAL[:, :, ::1], REAL[:, ::1], REAL[::1], WHOLE
    )


def multiply(Z: np.ndarray, y: np.ndarray, *, gram: bool) -> tuple[np.ndarray, np.ndarray]:
    """Z'Z if `gram`, and Z'y, for a stack of Z that each serve the same number of rows of y."""
    (stack, height, size), kernel = Z.shape, _compiled()
    A, b = np.zeros((stack * gram, size, size)), np.zeros((len(y), size))
    work = (height + 16) * (size + 16) * (len(y) // stack + gram * size // 2 + _ROWS)
    parts = 1 if work < 2 * _THREAD_WORK else -(-torch.get_num_threads() // stack)
    numbers = (size + _COLUMNS) * min(height, _DEPTH) + _ROWS * _COLUMNS + 8

    def run(first: int, last: int) -> None:
        kernel(first, last, Z, y, A, b, np.empty(numbers), parts)

    parallel_for(run, stack * parts, grain=1 + _THREAD_WORK // work)
    return A, b


def normal_equations(matrix: Any, vector: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """A dense stack of A, and b, from a dense stack or a `Matrix`."""
    if not isinstance(matrix, np.ndarray):
        A = Hessian(matrix, settings.gram, settings.ridge).dense().cpu().numpy()
        if settings.gram:
            vector = matrix.transposed_times(as_tensor(vector, matrix.device)).cpu().numpy()
        return np.ascontiguousarray(A), vector
    if not settings.gram:
        return matrix, vector
    A, b = multiply(matrix, vector, gram=True)
    if settings.ridge:
        A.reshape(len(A), -1)[:, :: A.shape[1] + 1] += settings.ridge
    return A, b
