"""Sixteen floats as one value, for a kernel's loops along short rows.

The loops that LLVM vectorises by itself take up to 64 floats at a time, and first check for overlaps, so a
row of a small network is mostly overhead. Lanes take +, -, * and / with each other, or then with a number:

    for j in range(0, width, LANES):
        store(y, (i, j), load(x, (i, j)) * scale)

Those that lie past the end of a row are neither read nor written. No index may be negative.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

LANES = 16
VECTOR = ir.VectorType(ir.FloatType(), LANES)
_PLACES, _ALIGNMENT = ir.VectorType(cgutils.int32_t, LANES), cgutils.int32_t(4)


class LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@extending.register_model(LanesType)
class _Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, VECTOR)


_LANES = LanesType()


def intrinsic(typing: Callable[..., Any]) -> Any:
    """numba's, whose callers leave out the first argument."""
    return extending.intrinsic(typing)


# Writing LLVM's instructions


def splat(builder: Any, number: Any, width: int = LANES) -> Any:
    """A vector of copies."""
    empty = ir.VectorType(number.type, width)(None)
    first = builder.insert_element(empty, number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(cgutils.int32_t, width)(None))


def shuffled(builder: Any, first: Any, second: Any, places: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(cgutils.int32_t, len(places))(places))


def _masked(builder: Any, name: str, returned: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returned, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.masked.{name}.v{LANES}f32.p0")
    return builder.call(function, arguments)


def _mask(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(
        "<", _PLACES(list(range(LANES))), splat(builder, builder.trunc(count, cgutils.int32_t))
    )


def read(builder: Any, start: Any, count: Any, rest: Any) -> Any:
    """The floats at ``start``, of which there are ``count``. Any lanes that are left hold ``rest``."""
    pointer, result = builder.bitcast(start, VECTOR.as_pointer()), cgutils.alloca_once(builder, VECTOR)
    # Only AVX-512 makes a mask cost nothing.
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            builder.store(builder.load(pointer, align=4), result)
        with short:
            builder.store(
                _masked(builder, "load", VECTOR, pointer, _ALIGNMENT, _mask(builder, count), rest), result
            )
    return builder.load(result)


def write(builder: Any, start: Any, count: Any, vector: Any) -> None:
    """The reverse."""
    pointer = builder.bitcast(start, VECTOR.as_pointer())
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, short):
        with whole:
            builder.store(vector, pointer, align=4)
        with short:
            _masked(builder, "store", ir.VoidType(), vector, pointer, _ALIGNMENT, _mask(builder, count))


def _located(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """Where an array's entry is, and how many its row has from there on."""
    kind = signature.args[0]
    assert kind.dtype == types.float32 and kind.layout == "C"
    array = context.make_array(kind)(context, builder, values[0])
    index = cgutils.unpack_tuple(builder, values[1]) if kind.ndim > 1 else [values[1]]
    width = builder.extract_value(array.shape, kind.ndim - 1)
    return cgutils.get_item_pointer(context, builder, kind, array, index), builder.sub(width, index[-1])


def _as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    return value if kind == _LANES else splat(builder, context.cast(builder, value, kind, types.float32))


def _index_of(array: Any) -> Any:
    return types.UniTuple(types.intp, array.ndim) if array.ndim > 1 else types.intp


# What kernels call


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The entries from ``index`` on. Past the row's end they are zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return read(builder, *_located(context, builder, signature, values), VECTOR(None))

    return _LANES(array, _index_of(array)), generate


@intrinsic
def load_or(typing: Any, array: Any, index: Any, rest: Any) -> Any:
    """The same, with ``rest`` past the row's end."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return read(builder, *_located(context, builder, signature, values), splat(builder, values[2]))

    return _LANES(array, _index_of(array), types.float32), generate


@intrinsic
def store(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        write(builder, *_located(context, builder, signature, values), values[2])

    return types.void(array, _index_of(array), _LANES), generate


@intrinsic
def zeros(typing: Any) -> Any:
    return _LANES(), lambda *_: VECTOR(None)


@intrinsic
def sum_of(typing: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (vector,) = values
        while half := vector.type.count // 2:
            halves = (shuffled(builder, vector, vector, [*range(at, at + half)]) for at in (0, half))
            vector = builder.fadd(*halves)
        return builder.extract_element(vector, cgutils.int32_t(0))

    return types.float32(_LANES), generate


@intrinsic
def lane(typing: Any, lanes: Any, place: Any) -> Any:
    return types.float32(_LANES, types.intp), lambda _, builder, __, values: builder.extract_element(*values)


def permutation(places: list[int]) -> Any:
    """A function whose lane i is its argument's lane ``places[i]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return shuffled(builder, values[0], values[0], places)

    return intrinsic(lambda typing, lanes: (_LANES(_LANES), generate))


@intrinsic
def where_positive(typing: Any, test: Any, lanes: Any, others: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", values[0], VECTOR(None)), *values[1:])

    return _LANES(_LANES, _LANES, _LANES), generate


@intrinsic
def differ(typing: Any, first: Any, second: Any) -> Any:
    """Whether any lane does."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_unordered("!=", *values), ir.IntType(LANES))
        return cgutils.is_not_null(builder, bits)

    return types.boolean(_LANES, _LANES), generate


def _define(operation: Any, instruction: str) -> None:
    def result(left: Any, right: Any) -> Any:
        return _LANES if left == _LANES and (right == _LANES or isinstance(right, types.Number)) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        right = _as_lanes(context, builder, values[1], signature.args[1])
        return getattr(builder, instruction)(values[0], right, flags=["contract"])

    extending.type_callable(operation)(lambda context: result)
    extending.lower_builtin(operation, LanesType, types.Any)(generate)


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
