"""Eight-lane float64 vectors and raw pointers for Numba.

Rows here are 8 to a few hundred numbers long. At that length an automatically vectorised loop spends
longer on alias checks and remainders than on arithmetic, so the kernels state their vectors themselves.
LLVM maps them to whatever the CPU has.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(64), LANES)
_POSITIONS = ir.Constant(_INTEGERS, list(range(LANES)))
_TAG = 0xFFFF


class _VectorType(types.Type):
    pass


_vector = _VectorType("quadroute_vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _DOUBLES))


def broadcast(builder: Any, value: Any, lanes: int = LANES) -> Any:
    """A scalar in every lane; a vector as it is."""
    if isinstance(value.type, ir.VectorType):
        return value
    empty = ir.Constant(ir.VectorType(value.type, lanes), None)
    first = builder.insert_element(empty, value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), lanes), None))


def _primitive(result: Any, emit: Callable[..., Any], name: str) -> Any:
    """A function for kernels whose body is `emit(builder, *arguments)`; scalars are widened to 64 bits."""

    def token() -> None:
        raise TypeError(f"{name} exists only inside Numba kernels")

    def wide(kind: Any) -> Any:
        return types.int64 if isinstance(kind, types.Integer) else kind

    @type_callable(token)
    def _type(context: Any) -> Any:
        def typer(first: Any, second: Any = None, third: Any = None, fourth: Any = None) -> Any:
            return result(*(wide(kind) for kind in (first, second, third, fourth) if kind is not None))

        return typer

    lower_builtin(token, types.VarArg(types.Any))(lambda _, builder, __, values: emit(builder, *values))
    return token


def _arithmetic(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def _type(context: Any) -> Any:
        return lambda left, right: _vector if _vector in (left, right) else None

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*(broadcast(builder, v) for v in values), flags=["contract"])

    for pair in ((_vector, _vector), (_vector, types.float64), (types.float64, _vector)):
        lower_builtin(function, *pair)(emit)


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


def _at(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), _DOUBLES.as_pointer())


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, signature, name), values)


def _if_less(builder: Any, *values: Any) -> Any:
    left, right, then, otherwise = (broadcast(builder, value) for value in values)
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


def _minimum(builder: Any, left: Any, right: Any) -> Any:
    return _if_less(builder, left, right, left, right)


def _maximum(builder: Any, left: Any, right: Any) -> Any:
    return _if_less(builder, right, left, left, right)


def _fold(combine: Callable[..., Any]) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        for distance in (4, 2, 1):
            order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), [i ^ distance for i in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, order))
        return builder.extract_element(value, ir.IntType(32)(0))

    return emit


def _put(builder: Any, vector: Any, lane: Any, value: Any) -> Any:
    chosen = builder.icmp_signed("==", _POSITIONS, broadcast(builder, lane))
    return builder.select(chosen, broadcast(builder, value), vector)


def _tagged(builder: Any, vector: Any, first: Any) -> Any:
    high = builder.and_(builder.bitcast(vector, _INTEGERS), ir.Constant(_INTEGERS, [~_TAG] * LANES))
    return builder.bitcast(builder.or_(high, builder.add(_POSITIONS, broadcast(builder, first))), _DOUBLES)


def _tag(builder: Any, value: Any) -> Any:
    return builder.and_(builder.bitcast(value, ir.IntType(64)), ir.IntType(64)(_TAG))


def _store(builder: Any, pointer: Any, index: Any, value: Any) -> Any:
    builder.store(broadcast(builder, value), _at(builder, pointer, index), align=8)
    return index


# `minimum` and `maximum` return their second argument if either is NaN.
load = _primitive(_vector, lambda builder, *place: builder.load(_at(builder, *place), align=8), "load")
store = _primitive(types.int64, _store, "store")
spread = _primitive(_vector, broadcast, "spread")
if_less = _primitive(_vector, _if_less, "if_less")
minimum = _primitive(_vector, _minimum, "minimum")
maximum = _primitive(_vector, _maximum, "maximum")
absolute = _primitive(_vector, lambda builder, v: _call(builder, "llvm.fabs.v8f64", _DOUBLES, v), "absolute")
root = _primitive(_vector, lambda builder, v: _call(builder, "llvm.sqrt.v8f64", _DOUBLES, v), "root")
smallest = _primitive(types.float64, _fold(_minimum), "smallest")
largest = _primitive(types.float64, _fold(_maximum), "largest")
total = _primitive(types.float64, _fold(ir.IRBuilder.fadd), "total")
# `put(vector, lane, value)` replaces one lane, or none if `lane` is out of range.
put = _primitive(_vector, _put, "put")
# `tagged` writes each lane's index into its lowest bits, so that one reduction finds a minimum and its place.
tagged = _primitive(_vector, _tagged, "tagged")
tag = _primitive(types.int64, _tag, "tag")


@intrinsic
def address(context: Any, source: Any, index: Any) -> Any:
    """A pointer to element `index` of a contiguous array, or of another pointer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_array = isinstance(source, types.Array)
        base = context.make_array(source)(context, builder, values[0]).data if is_array else values[0]
        return builder.gep(base, [values[1]])

    return types.CPointer(source.dtype)(source, types.int64), emit
