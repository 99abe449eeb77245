"""Puts an interrupt off until the work that it would tear is at a safe point."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class HeldInterrupt:
    error: BaseException | None = None


@contextmanager
def holding_interrupts(catch_signal: bool) -> Iterator[HeldInterrupt]:
    """Raises, at the end of the block, whatever has been put into the record that it yields.

    With `catch_signal`, the first Ctrl-C goes there too. A second one is raised at once.
    """
    held = HeldInterrupt()

    def hold(number: int, frame: object) -> None:
        held.error = KeyboardInterrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    is_main_thread = threading.current_thread() is threading.main_thread()
    catches = catch_signal and is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if catches:
        signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        if catches:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if held.error is not None:
            raise held.error from None
