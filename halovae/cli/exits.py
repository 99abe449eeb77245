"""How a command ends: its exit codes, and the one line that it prints for a user's error."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable

from halovae import errors

VALIDATION_MISSED = 1
_BAD_INPUT = 3  # argparse takes 2
_INTERRUPTED = 130
_EXIT_CODES = {
    errors.BackendError: 4,
    errors.MemoryLimitError: 5,
    errors.RankError: 6,
    errors.NonFiniteError: 7,
    errors.OutputError: 8,
}
_SECONDS_TO_UNWIND = 20


def guarded(command: Callable[[], int], level: int = logging.INFO) -> int:
    """Runs a command with logging on, and turns a user's error into one line and an exit code."""
    is_rank_0 = os.environ.get("RANK", "0") == "0"
    log, handler = logging.getLogger("halovae"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(level if is_rank_0 else logging.ERROR)
    previous_handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        with errors.optional_dependencies():
            return command()
    except errors.HalovaeError as error:
        if level == logging.DEBUG:
            raise
        # Rank 0 nearly always has the same error. It prints it, and the launcher then ends this rank while it waits.
        if not is_rank_0 and _interrupted_within(seconds=5):
            return _INTERRUPTED
        one_line = " ".join(str(error).split())
        print(f"halovae: error: {one_line}", file=sys.stderr)
        return _exit_code(error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, previous_handler)
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def _exit_code(error: errors.HalovaeError) -> int:
    for kind, code in _EXIT_CODES.items():
        if isinstance(error, kind):
            return code
    return _BAD_INPUT


def _terminate(number: int, frame: object) -> None:
    """Unwinds once, so that partial files are removed. If that stalls or is swallowed, the alarm ends the process."""
    signal.signal(number, signal.SIG_IGN)
    signal.alarm(_SECONDS_TO_UNWIND)
    raise KeyboardInterrupt


def _interrupted_within(seconds: float) -> bool:
    try:
        time.sleep(seconds)
    except KeyboardInterrupt:
        return True
    return False
