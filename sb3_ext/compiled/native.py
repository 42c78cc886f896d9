"""What kernels need of threads: C functions that work without the GIL, and words that two threads share."""

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from sb3_ext.compiled.lanes import intrinsic


def python_function(name: str, returned: Any, *arguments: Any) -> Any:
    """One of the interpreter's C functions, for Python to call."""
    return ctypes.PYFUNCTYPE(returned, *arguments)((name, ctypes.pythonapi))


def _external(name: str, signature: Any, function: Any) -> Any:
    """Cached kernels know it by name, since its address differs in each process."""
    binding.add_symbol(f"sb3_ext_{name}", ctypes.cast(function, ctypes.c_void_p).value)
    return types.ExternalFunction(f"sb3_ext_{name}", signature)


_python = ctypes.pythonapi
acquire_lock = _external("acquire_lock", types.intc(types.intp, types.intc), _python.PyThread_acquire_lock)
release_lock = _external("release_lock", types.void(types.intp), _python.PyThread_release_lock)
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
give_way = _external("give_way", types.intc(), _yield)
"""Let any other thread that is waiting for this core have it."""

_KEY = python_function("PyThread_tss_alloc", ctypes.c_void_p)()
python_function("PyThread_tss_create", ctypes.c_int, ctypes.c_void_p)(_KEY)
binding.add_symbol("sb3_ext_key", _KEY)
_external("own_address", None, _python.PyThread_tss_get)


def set_own_address(address: int) -> None:
    """Give this thread's kernels an address that no other thread's see."""
    python_function("PyThread_tss_set", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(_KEY, address)


@intrinsic
def own_address(typing: Any) -> Any:
    """What this thread has set, or 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        module, kind = builder.module, ir.FunctionType(cgutils.intp_t, [cgutils.voidptr_t])
        key = module.globals.get("sb3_ext_key") or ir.GlobalVariable(module, cgutils.int8_t, "sb3_ext_key")
        return builder.call(cgutils.get_or_insert_function(module, kind, "sb3_ext_own_address"), [key])

    return types.intp(), generate


# A thread that reads one of these words also sees all that was written before it.


def _word(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, values[0]).data, [values[1]])


@intrinsic
def peek(typing: Any, words: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, values), "seq_cst", 8)

    return types.int64(words, types.intp), generate


@intrinsic
def change(typing: Any, words: Any, place: Any, old: Any, new: Any) -> Any:
    """Write ``new`` if the word holds ``old``, in one step. Returns whether it did."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = _word(context, builder, signature, values)
        return builder.extract_value(builder.cmpxchg(word, values[2], values[3], "seq_cst", "seq_cst"), 1)

    return types.boolean(words, types.intp, types.int64, types.int64), generate
