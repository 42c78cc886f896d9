"""What Ctrl-C and SIGTERM do: interrupt, or ask for a pause so that a checkpoint can be saved first."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType


@contextmanager
def pausing_on_signals(on_signal: Callable[[], object] = lambda: None) -> Iterator[Callable[[], bool]]:
    """Give a function that says whether a signal has come. A second Ctrl-C interrupts as usual."""
    received: list[int] = []

    def handle(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        on_signal()

    with _handling(handle, signal.SIGINT, signal.SIGTERM):
        yield lambda: bool(received)


def interrupting_on_sigterm() -> AbstractContextManager[None]:
    """Make SIGTERM unwind the program as Ctrl-C does, so that no half-written file is left."""
    return _handling(signal.default_int_handler, signal.SIGTERM)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], object], *numbers: int) -> Iterator[None]:
    is_allowed = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_allowed}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)
