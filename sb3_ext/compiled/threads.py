"""Sharing out the threads that torch is allowed, for the time of a ``learn`` or ``train``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import torch as th
from threadpoolctl import ThreadpoolController

from sb3_ext.compiled.second_core import second_core


@contextmanager
def sharing_threads(has_jobs: bool) -> Iterator[None]:
    """If there are jobs for the second core it takes one. Torch's idle threads would otherwise spin there."""
    count = th.get_num_threads()
    lends = has_jobs and count > 1
    with ExitStack() as stack:
        if lends:
            stack.callback(th.set_num_threads, count)
            th.set_num_threads(count - 1)
        # Kernels call BLAS for huge matrices, and torch's count would not reach it.
        stack.enter_context(_blas().limit(limits=count - lends))
        stack.enter_context(second_core.lent(lends))
        yield


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
