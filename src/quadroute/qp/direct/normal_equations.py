"""Form Z'Z and Z'y on the kernel's own threads.

After a BLAS call, BLAS's threads spin for longer than most batches take, and slow the kernel: a whole batch
took 20% to 60% longer with NumPy's or torch's product than with this one.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from quadroute.qp.direct.kernel.vectors import address, broadcast
from quadroute.qp.precision import LEAST_SQUARE
from quadroute.qp.problem.matrices import DenseMatrix, as_array, as_tensor
from quadroute.qp.problem.problem import Problem
from quadroute.runtime.kernels import FAST_MATH, kernel, step
from quadroute.runtime.threads import parallel_for, thread_count

# A tile of sums fills most of the vector registers. ROWS divides COLUMNS.
_ROWS, _COLUMNS = (8, 16) if binding.get_host_cpu_features().get("avx512f") else (4, 8)
_DEPTH = 256
_THREAD_WORK = 2_000_000


class NormalEquations(NamedTuple):
    A: np.ndarray  # (K, n, n)
    b: np.ndarray  # (count, n)
    squares: np.ndarray  # |y|^2 for each problem; empty if A and b were given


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
                entry = Z[k * size + whole + j] if whole + j < size else 0.0
                panels[whole * depth + k * _COLUMNS + j] = entry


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


@step(fastmath=FAST_MATH)
def _add_images(normal: Any, y: Any, problems: Any, top: int, panels: Any, depth: int) -> None:
    """Add what the rows of Z from `top` give to Z'y, and the same entries of y to |y|^2."""
    (_, b, squares), (i, end), height = normal, problems, y.shape[1]
    while i < end:
        # A last, short block repeats one row, so as not to read past the end of y.
        rows, down = (_ROWS, height) if i + _ROWS <= end else (1, 0)
        left, size = address(y, i * height + top), b.shape[1]
        _add_rows(address(b, i * size), rows, size, size, left, (down, 1), panels, depth)
        for row in range(rows):
            square = 0.0
            for k in range(depth):
                square += left[row * height + k] ** 2
            squares[i + row] += square
        i += rows


@kernel
def _product_range(first: int, last: int, Z: Any, y: Any, normal: Any, parts: int) -> None:
    """Each item is one part of one matrix's work. A is empty if it is not wanted."""
    (stack, height, size), repeat, A = Z.shape, len(y) // len(Z), normal[0]
    memory = np.empty((size + _COLUMNS) * min(height, _DEPTH) + _ROWS * _COLUMNS + 8)
    for item in range(first, last):
        matrix, part = item // parts, item % parts
        problems = (matrix * repeat + repeat * part // parts, matrix * repeat + repeat * (part + 1) // parts)
        for top in range(0, height, _DEPTH):
            depth = min(_DEPTH, height - top)
            panels = address(memory, _ROWS * _COLUMNS + -(np.int64(memory.ctypes.data) // 8) % 8)
            _pack(panels, address(Z, (matrix * height + top) * size), depth, size)
            if len(A) == stack:
                _add_gram(address(A, matrix * size * size), size, panels, depth, part, parts)
            _add_images(normal, y, problems, top, panels, depth)
        if len(A) == stack:
            _mirror(address(A, matrix * size * size), size, part, parts)


@step
def _mirror(A: Any, size: int, part: int, parts: int) -> None:
    """Copy this part's rows to the upper triangle. The tiles on the diagonal were computed whole."""
    for i in range(part * _ROWS, size, parts * _ROWS):
        for j in range(i - i % _COLUMNS):
            for row in range(i, min(i + _ROWS, size)):
                A[j * size + row] = A[row * size + j]


def multiply(Z: np.ndarray, y: np.ndarray, *, gram: bool) -> NormalEquations:
    """For a stack of Z that each serve the same number of rows of y. Z'Z is left out unless `gram`."""
    stack, height, size = Z.shape
    normal = (np.zeros((stack * gram, size, size)), np.zeros((len(y), size)), np.zeros(len(y)))
    work = (height + 16) * (size + 16) * (len(y) // stack + gram * size // 2 + _ROWS)
    parts = 1 if work < 2 * _THREAD_WORK else -(-thread_count() // stack)
    parallel_for(_product_range, stack * parts, Z, y, normal, parts, grain=1 + _THREAD_WORK // work)
    return NormalEquations(*normal)


def normal_equations(problem: Problem) -> NormalEquations:
    """A is formed once, and kept for the methods that follow."""
    hessian, y, matrix = problem.hessian, problem.vector, problem.hessian.matrix
    if not hessian.gram:
        return NormalEquations(matrix.entries(), y, np.empty(0))
    is_new = hessian.formed is None
    if isinstance(matrix, DenseMatrix):
        A, b, squares = multiply(matrix.entries(), y, gram=is_new)
    else:
        A = as_array(matrix.dense(gram=True)) if is_new else np.empty(0)
        b = as_array(matrix.transposed_times(as_tensor(y, matrix.device)))
        squares = np.vecdot(y, y)
    if hessian.formed is None:
        diagonal = A.reshape(len(A), -1)[:, :: hessian.size + 1]
        if hessian.ridge:
            diagonal += hessian.ridge
        if diagonal.min() < LEAST_SQUARE:
            diagonal[:] = as_array(hessian.without_underflow(as_tensor(diagonal, matrix.device)))
        hessian.formed = A
    return NormalEquations(hessian.formed, b, squares)
