"""How a command ends: its exit codes, and the one line that it prints for a user's error."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from halovae import errors
from halovae._util.files import system_reason
from halovae._util.signals import termination_as_interrupt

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


@termination_as_interrupt()  # to its very end, since dropping an error runs finalisers too
def guarded(command: Callable[[], int], level: int = logging.INFO) -> int:
    """Runs a command with logging on, and turns a user's error into one line and an exit code."""
    is_rank_0 = os.environ.get("RANK", "0") == "0"
    log, handler = logging.getLogger("halovae"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(level if is_rank_0 else logging.ERROR)
    try:
        with errors.optional_dependencies(), _explaining_the_system():
            return command()
    except errors.HalovaeError as error:
        log.debug("the error's traceback:", exc_info=True)
        # Rank 0 nearly always has the same error. It prints it, and torchrun then ends this rank while it waits.
        if not is_rank_0 and _interrupted_within(seconds=5):
            return _INTERRUPTED
        one_line = " ".join(str(error).split())
        print(f"halovae: error: {one_line}", file=sys.stderr)
        return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), _BAD_INPUT)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def print_result(result: object) -> None:
    """Prints to standard output, which may be a pipe that has closed or a file on a full disk."""
    try:
        print(result, flush=True)
    except OSError as error:
        # Python would try to write the rest again as it exits, and print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise errors.OutputError(f"cannot write to standard output: {system_reason(error)}") from error


@contextmanager
def _explaining_the_system() -> Iterator[None]:
    """Turns the system's refusal of a file or of memory into a user's error, wherever it comes from."""
    try:
        with errors.reporting_memory():
            yield
    except OSError as error:
        if error.filename is None:
            raise
        raise errors.InputError(f"cannot use {error.filename}: {system_reason(error)}") from error


def _interrupted_within(seconds: float) -> bool:
    try:
        time.sleep(seconds)
    except KeyboardInterrupt:
        return True
    return False
