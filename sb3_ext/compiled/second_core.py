"""A thread that runs a compiled job while Python goes on with something else.

A job takes tens of microseconds, which is less than handing over the GIL would. So the thread stays inside
one kernel, and watches a word. A job that it has not taken by the time that it is needed runs on the first
thread, so a busy second core costs little, and the result never depends on who ran it.
"""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from sb3_ext.compiled.calls import fails
from sb3_ext.compiled.jit import Indices, kernel, part, without_gil
from sb3_ext.compiled.native import acquire_lock, change, give_way, peek, python_function, release_lock
from sb3_ext.compiled.scratch import clear_scratch, provide_scratch
from sb3_ext.compiled.structs import Struct

# The shared words, and the states of a job.
STATE, IS_ASLEEP, IS_CLOSED = range(3)
NONE, OFFERED, TAKEN, DONE, FAILED = range(5)
# A thread that waits looks so often before it gives way. The second sleeps after about a millisecond.
LOOKS, WAITS = 500, 2000


class Desk(Struct):
    """Where one job at a time is left: the addresses of a part, and of the ``Struct`` that it takes."""

    words: Indices
    lock: int  # on which the second thread sleeps
    function: int
    argument: int

    def __init__(self) -> None:
        lock = python_function("PyThread_allocate_lock", ctypes.c_void_p)()
        python_function("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
        super().__init__(words=np.zeros(3, np.int64), lock=lock)


@part
def _run_if_offered(desk: Desk) -> None:
    if change(desk.words, STATE, OFFERED, TAKEN):
        clear_scratch()
        change(desk.words, STATE, TAKEN, FAILED if fails(desk.function, desk.argument) else DONE)


@part
def _wake(desk: Desk) -> None:
    if change(desk.words, IS_ASLEEP, 1, 0):
        release_lock(desk.lock)


@part
def _is_wanted(desk: Desk, n_looks: int) -> bool:
    for _ in range(n_looks):
        if peek(desk.words, STATE) == OFFERED:
            return True
    return peek(desk.words, IS_CLOSED) != 0


@without_gil
def _serve(desk: Desk) -> None:
    n_waits = 0
    while not peek(desk.words, IS_CLOSED):
        if _is_wanted(desk, LOOKS):
            _run_if_offered(desk)
            n_waits = 0
        elif n_waits < WAITS:
            give_way()
            n_waits += 1
        else:
            change(desk.words, IS_ASLEEP, 0, 1)
            if _is_wanted(desk, 1):  # just too early to have woken it
                _wake(desk)
            acquire_lock(desk.lock, 1)
            n_waits = 0


@kernel
def _offer(desk: Desk, function: int, argument: int) -> None:
    desk.function, desk.argument = function, argument
    change(desk.words, STATE, NONE, OFFERED)
    _wake(desk)


@kernel
def _collect(desk: Desk) -> bool:
    """See any job through. Returns whether all went well."""
    _run_if_offered(desk)
    n_looks = 0
    while peek(desk.words, STATE) == TAKEN:
        n_looks += 1
        if n_looks % LOOKS == 0:
            give_way()
    state = peek(desk.words, STATE)
    change(desk.words, STATE, state, NONE)
    return state != FAILED


@kernel
def _close(desk: Desk) -> None:
    change(desk.words, IS_CLOSED, 0, 1)
    _wake(desk)


class SecondCore(threading.local):
    """Each thread that trains has its own. Outside ``lent`` a job simply waits for ``finish``."""

    def __init__(self) -> None:
        self._desk, self._is_lent = Desk(), False
        self._thread: threading.Thread | None = None
        self._job: Struct | None = None  # kept alive until it is done

    def start(self, function: int, job: Struct) -> None:
        """Have the part at this address run on ``job``. Nothing that it uses may change until ``finish``."""
        self.finish()
        if self._is_lent and self._thread is None:
            self._start_thread()
        self._job = job
        _offer(self._desk, function, job.address)

    def finish(self) -> None:
        if self._job is not None:
            has_worked, self._job = _collect(self._desk), None
            if not has_worked:
                raise MemoryError("there is not enough memory for an update; lower batch_size")

    @contextmanager
    def lent(self, is_allowed: bool) -> Iterator[None]:
        """Its thread starts with the first job, and has ended when this returns. Any outer loan holds."""
        provide_scratch()
        was_lent, self._is_lent = self._is_lent, self._is_lent or is_allowed
        try:
            yield
        finally:
            self._is_lent = was_lent
            self._end_thread()
            self.finish()

    def forget_thread(self) -> None:
        """A forked process has only the thread that forked."""
        self.finish()
        self._desk, self._thread = Desk(), None

    def _start_thread(self) -> None:
        def serve(desk: Desk) -> None:
            provide_scratch()
            _serve(desk)

        self._desk.words[IS_CLOSED] = 0
        self._thread = threading.Thread(target=serve, args=[self._desk], name="second core", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:  # the system allows no more threads
            self._thread, self._is_lent = None, False

    def _end_thread(self) -> None:
        if (thread := self._thread) is not None:
            _close(self._desk)
            if thread.is_alive():
                thread.join()
            self._thread = None


second_core = SecondCore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=second_core.finish, after_in_child=second_core.forget_thread)
