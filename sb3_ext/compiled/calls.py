"""Calling a part by its address, so that one kernel can run layers that it has never heard of."""

from typing import Any

import numba
from numba import extending, types
from numba.core import cgutils

from sb3_ext.compiled.jit import ready
from sb3_ext.compiled.lanes import intrinsic
from sb3_ext.compiled.structs import Struct

_MATRIX = numba.float32[:, ::1]


def address_of(function: Any) -> int:
    """Where a part's machine code is, in this process. Asking compiles it."""
    (form,) = ready(function).overloads.values()
    return form.library.get_pointer_to_function(form.fndesc.llvm_func_name)


def caster(kind: type[Struct]) -> Any:
    """A function that gives a kernel the ``Struct`` of this kind at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], cgutils.intp_t.as_pointer())

    return extending.intrinsic(lambda typing, address: (kind._numba_type_(address), generate))


@intrinsic
def borrowed(typing: Any, array: Any) -> Any:
    """The same array, which something else must keep alive. That saves counting its references."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.insert_value(values[0], values[0].type.elements[0](None), 0)

    return array(array), generate


def _invoke(context: Any, builder: Any, returned: Any, values: Any, kinds: Any, arguments: Any) -> Any:
    """The status and result of the part at ``values[0]``, given the ``Struct`` at ``values[1]`` first."""
    kinds, convention = [types.CPointer(types.intp), *kinds], context.call_conv
    function = builder.inttoptr(values[0], convention.get_function_type(returned, kinds).as_pointer())
    struct = builder.inttoptr(values[1], cgutils.intp_t.as_pointer())
    return convention.call_function(builder, function, returned, kinds, [struct, *arguments])


@intrinsic
def call(typing: Any, address: Any, struct: Any, arguments: Any) -> Any:
    """The matrix that the part at ``address`` returns, given the ``Struct`` at ``struct`` and a tuple."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = cgutils.unpack_tuple(builder, values[2])
        status, result = _invoke(context, builder, _MATRIX, values, arguments, given)
        with cgutils.if_unlikely(builder, status.is_error):
            context.call_conv.return_status_propagate(builder, status)
        return result

    return _MATRIX(address, struct, arguments), generate


@intrinsic
def fails(typing: Any, address: Any, struct: Any) -> Any:
    """Run a part that takes only a ``Struct`` and returns nothing. Returns whether it raised an error."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _invoke(context, builder, types.none, values, [], [])[0].is_error

    return types.boolean(address, struct), generate
