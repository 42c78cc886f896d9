"""The decorators that compile a kernel, once, for the types in its annotations."""

import logging
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
import numpy as np
import scipy.linalg  # noqa: F401  Kernels call its BLAS, whose threads can only be limited once it is loaded.
from filelock import FileLock
from numba.core import event

from sb3_ext.compiled.structs import numba_type

logger = logging.getLogger(__name__)

F = np.float32
U = np.uint64  # an index of this type is not checked for being negative
Single = Annotated[Any, numba.float32]
# Arrays are C-contiguous.
Vector = Annotated[np.ndarray, numba.float32[::1]]
Matrix = Annotated[np.ndarray, numba.float32[:, ::1]]
Cube = Annotated[np.ndarray, numba.float32[:, :, ::1]]
Doubles = Annotated[np.ndarray, numba.float64[::1]]
DoubleTable = Annotated[np.ndarray, numba.float64[:, ::1]]
Indices = Annotated[np.ndarray, numba.int64[::1]]
IndexTable = Annotated[np.ndarray, numba.int64[:, ::1]]
IndexCube = Annotated[np.ndarray, numba.int64[:, :, ::1]]
Columns = Annotated[np.ndarray, numba.uint32[::1]]
Flags = Annotated[np.ndarray, numba.boolean[::1]]
FlagTable = Annotated[np.ndarray, numba.boolean[:, ::1]]

# Sums may be reordered, so that loops vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile ``function`` for Python and other kernels to call, or load it from numba's cache."""
    compiled = ready(_declared(function))
    if not any(isinstance(kind, numba.types.Array | numba.types.BaseTuple) for kind in compiled.declared):
        # There is one form to choose from, and numba's look at a Struct's type costs most of a short call.
        (form,) = compiled.overloads.values()
        compiled.__class__ = type("Kernel", (type(compiled),), {"__call__": staticmethod(form.entry_point)})
    return cast(Function, compiled)


def part(function: Function) -> Function:
    """The same for a function that only kernels call. It waits until one of them needs it."""
    return cast(Function, _declared(function, no_cpython_wrapper=True))


def in_place(function: Function) -> Function:
    """A ``part`` that only works on the arrays that it is given, and so need not count references to them.

    It may slice them, but may not make, reshape or return an array, nor call anything that does.
    """
    return cast(Function, _declared(function, no_cpython_wrapper=True, _nrt=False))


def inlined(function: Function) -> Function:
    """A ``part`` of a few lines, which is called in an inner loop."""
    return cast(Function, _declared(function, no_cpython_wrapper=True, forceinline=True))


def without_gil(function: Function) -> Function:
    """A ``kernel`` that lets Python's other threads run meanwhile."""
    return cast(Function, ready(_declared(function, nogil=True)))


def deferred(function: Function) -> Callable[[], Function]:
    """A ``kernel`` that few agents need. Call this to get it, compiled."""
    return cache(partial(kernel, function))


def tuple_of(*hints: Any) -> Any:
    """numba's type for a plain tuple of these."""
    return numba.types.Tuple(list(map(numba_type, hints)))


def _declared(function: Callable[..., Any], **options: Any) -> Any:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise ValueError("the DQN agents are compiled by numba; unset NUMBA_DISABLE_JIT")
    hints = get_type_hints(function, include_extras=True)
    signature = tuple(numba_type(hint) for name, hint in hints.items() if name != "return")
    # The cache goes by this name, and would not notice a change in another file.
    function.__qualname__ += f"_{_checksum(function, signature):08x}"
    compiled: Any = numba.njit(**_OPTIONS, **options)(function)
    compiled.declared = signature
    return compiled


def ready(compiled: Any) -> Any:
    """Compile a kernel or part, after those that it calls.

    With one signature each and all of them cached, every process runs the very same machine code.
    """
    if compiled.overloads:
        return compiled
    for value in _named_by(compiled.py_func):
        if hasattr(value, "declared"):
            ready(value)
    turn: AbstractContextManager[Any] = nullcontext()
    try:
        compiled.enable_caching()
        # Processes that start together would each compile their own form of it, and round differently.
        turn = FileLock(Path(compiled.stats.cache_path, "compiling.lock"))
    except RuntimeError:
        _warn("No folder can hold the compiled learner; set NUMBA_CACHE_DIR to one that is writable.")
    with turn, event.install_listener("numba:compile", _Announcer()):
        try:
            compiled.compile(compiled.declared)
        except Exception:  # a full disk or a power cut damages a file, and reading it can raise anything
            if compiled.stats.cache_misses:  # the cache had been read, so the fault is the function's
                raise
            compiled.recompile()  # which empties its cache
            compiled.compile(compiled.declared)
    compiled.disable_compile()
    return compiled


def _named_by(function: Any) -> list[Any]:
    return list(map(function.__globals__.get, function.__code__.co_names))


def _checksum(function: Any, signature: tuple[Any, ...]) -> int:
    """Of all that is compiled into ``function``: its types, and the kernels and constants that it names."""
    used = [getattr(value, "__qualname__", value) for value in _named_by(function)]
    text = repr([signature, *(value for value in used if isinstance(value, str | int | float | np.number))])
    sources = map(Path(__file__).with_name, ("jit.py", "structs.py", "calls.py", "lanes.py", "native.py"))
    return zlib.crc32(b"".join([text.encode(), *map(_read, (*sources, Path(function.__code__.co_filename)))]))


_read = cache(Path.read_bytes)
_warn = cache(logger.warning)


class _Announcer(event.Listener):
    def on_start(self, event: Any) -> None:
        _warn("Compiling the learner, which takes about a minute. Later runs reuse it.")

    def on_end(self, event: Any) -> None:
        pass
