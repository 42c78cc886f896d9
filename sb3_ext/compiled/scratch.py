"""Matrices that last until their thread next calls ``clear_scratch``.

A pass makes dozens of small ones, and allocating them and counting their references took a fifth of its
time. These are cut from one block, each at the start of a cache line. So a kernel that Python calls begins
with ``clear_scratch``, and copies any of them that it returns.
"""

import threading
from typing import Any

import numba
import numpy as np

from sb3_ext.compiled.calls import caster
from sb3_ext.compiled.jit import F, Matrix, inlined, part
from sb3_ext.compiled.lanes import intrinsic
from sb3_ext.compiled.native import own_address, set_own_address
from sb3_ext.compiled.structs import Struct

# In bytes. A large matrix is better freed when it is done with, so that the cache holds what comes next.
SIZE, MAX_MATRIX, LINE = 2**23, 2**18, 64


class Scratch(Struct):
    """Addresses in one thread's block."""

    start: int
    free: int
    end: int

    def __init__(self) -> None:
        self._memory = np.empty(SIZE + LINE, np.uint8)
        start = self._memory.ctypes.data + -self._memory.ctypes.data % LINE
        super().__init__(start=start, free=start, end=start + SIZE)


_scratch_at, _thread = caster(Scratch), threading.local()


def provide_scratch() -> None:
    """Give this thread a block. Without one its matrices are ordinary arrays."""
    if not hasattr(_thread, "scratch"):
        _thread.scratch = Scratch()
        set_own_address(_thread.scratch.address)


provide_scratch()


@intrinsic
def _floats_at(typing: Any, address: Any) -> Any:
    kind = numba.types.CPointer(numba.float32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return kind(address), generate


@part
def empty_matrix(height: int, width: int) -> Matrix:
    size, address = -(-4 * height * width // LINE) * LINE, own_address()
    if address and size <= MAX_MATRIX:
        scratch = _scratch_at(address)
        if scratch.free + size <= scratch.end:
            scratch.free += size
            return numba.carray(_floats_at(scratch.free - size), (height, width))
    return np.empty((height, width), F)


@part
def zero_matrix(height: int, width: int) -> Matrix:
    matrix = empty_matrix(height, width)
    matrix.fill(0)
    return matrix


@inlined
def scratch_mark() -> int:
    """What to give ``rewind_scratch``, to be done with the matrices that are made from now on."""
    address = own_address()
    return _scratch_at(address).free if address else 0


@inlined
def rewind_scratch(mark: int) -> None:
    if mark:
        _scratch_at(own_address()).free = mark


@inlined
def clear_scratch() -> None:
    address = own_address()
    rewind_scratch(_scratch_at(address).start if address else 0)
