"""The decorator that compiles a kernel, once, for the types in its annotations."""

import logging
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numba
import numpy as np
import scipy.linalg  # noqa: F401  Kernels call its BLAS, whose threads can only be limited once it is loaded.
from numba.core import event

logger = logging.getLogger(__name__)

# Arrays are C-contiguous.
Vector = Annotated[np.ndarray, numba.float32[::1]]
Matrix = Annotated[np.ndarray, numba.float32[:, ::1]]
Cube = Annotated[np.ndarray, numba.float32[:, :, ::1]]
Indices = Annotated[np.ndarray, numba.int64[::1]]
IndexTable = Annotated[np.ndarray, numba.int64[:, ::1]]
Columns = Annotated[np.ndarray, numba.uint32[::1]]
Flags = Annotated[np.ndarray, numba.boolean[::1]]
Chances = Annotated[np.ndarray, numba.float64[:, ::1]]

F = np.float32
_SCALARS = {int: numba.int64, float: numba.float32, bool: numba.boolean}
# Sums may be reordered, so that loops vectorise. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}

Function = TypeVar("Function", bound=Callable[..., Any])


_uncompiled_parts: list[Any] = []


class _OnCacheMiss(event.Listener):
    def on_start(self, event: Any) -> None:
        _announce()
        parts, _uncompiled_parts[:] = list(_uncompiled_parts), []
        for waiting in parts:
            _compile(waiting)

    def on_end(self, event: Any) -> None:
        pass


@cache
def _announce() -> None:
    logger.warning("Compiling the learner, which takes some seconds. Later runs reuse it.")


def _type_of(hint: Any) -> Any:
    return _SCALARS.get(hint) or hint.__metadata__[0]


def tuple_of(*hints: Any) -> Any:
    """numba's type for a plain tuple of these."""
    return numba.types.Tuple([_type_of(hint) for hint in hints])


@cache
def _sources_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def kernel(function: Function) -> Function:
    """Compile ``function`` for Python to call, or load it from numba's cache.

    It gets one signature, so processes that start together write the same cache.
    """
    # The cache goes by this name, and would not notice that a part in another file had changed.
    function.__qualname__ += f"_{_sources_checksum():08x}"
    compiled: Any = numba.njit(**_OPTIONS)(function)
    try:
        compiled.enable_caching()
    except RuntimeError:
        _warn_of_no_cache()
    with event.install_listener("numba:compile", _OnCacheMiss()):
        _compile(compiled)
    return cast(Function, compiled)


def part(function: Function) -> Function:
    """A function that only kernels can call. It is compiled with them, and lies in their cache."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    _uncompiled_parts.append(numba.njit(**options)(function))
    return _uncompiled_parts[-1]


def _compile(dispatcher: Any) -> None:
    hints = get_type_hints(dispatcher.py_func, include_extras=True)
    dispatcher.compile(tuple(_type_of(hint) for name, hint in hints.items() if name != "return"))
    dispatcher.disable_compile()


@cache
def _warn_of_no_cache() -> None:
    logger.warning("No folder can hold the compiled learner; set NUMBA_CACHE_DIR to one that is writable.")
