"""Handles the signals that end a process: Ctrl-C, SIGTERM and SIGHUP. No other module imports `signal`."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

CTRL_C = signal.SIGINT
_SECONDS_TO_UNWIND = 20
_SECONDS_TO_LEAVE_A_FINALISER = 0.2


def _terminating_signals() -> list[signal.Signals]:
    """Returns the signals, besides Ctrl-C, at which a command cleans up and ends. Under nohup, SIGHUP is not one."""
    if sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, signal.SIGHUP]


def ignore_termination() -> None:
    """Makes this process ignore Ctrl-C, SIGTERM and SIGHUP from now on.

    It is for a rank that follows. A launcher or a service manager signals every process, and rank 0 needs the others
    to finish the requests that it has.
    """
    for number in (CTRL_C, *_terminating_signals()):
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def children_ignoring_ctrl_c() -> Iterator[None]:
    """A process that is started within the block ignores Ctrl-C from its first moment, as this one does meanwhile."""
    previous_handler = signal.signal(CTRL_C, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(CTRL_C, previous_handler)


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Within the block, SIGTERM and SIGHUP raise KeyboardInterrupt as Ctrl-C does, and no finaliser swallows it."""
    previous_handlers = {number: signal.signal(number, _unwind) for number in _terminating_signals()}
    try:
        with _repeating_dropped_interrupts():
            yield
    finally:
        for number, previous_handler in previous_handlers.items():
            if signal.getsignal(number) is _unwind:
                signal.signal(number, previous_handler)


def _unwind(number: int, frame: object) -> None:
    """Interrupts once, so that partial files are removed. If that stalls, the alarm ends the process."""
    for terminating in _terminating_signals():
        signal.signal(terminating, signal.SIG_IGN)
    signal.alarm(_SECONDS_TO_UNWIND)
    raise KeyboardInterrupt


@contextmanager
def _repeating_dropped_interrupts() -> Iterator[None]:
    """Interrupts again if a signal came while a finaliser ran, where Python drops any exception."""
    report = sys.unraisablehook
    timers: list[threading.Timer] = []

    def repeat_or_report(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            report(unraisable)
            return
        signal.signal(CTRL_C, signal.default_int_handler)  # a shell's background job ignores the signal
        timer = threading.Timer(_SECONDS_TO_LEAVE_A_FINALISER, _thread.interrupt_main)
        timer.daemon = True
        timers.append(timer)
        timer.start()

    sys.unraisablehook = repeat_or_report
    try:
        yield
    finally:
        sys.unraisablehook = report
        for timer in timers:
            timer.cancel()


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
