"""The command line. Nothing heavy is imported until the arguments have been read."""

import logging
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence

from halovae import errors
from halovae.cli.parser import make_parser

MISS = 1
_INTERRUPTED = 130
_EXIT_CODES = {
    errors.BackendError: 4,
    errors.MemoryLimitError: 5,
    errors.RankError: 6,
    errors.NonFiniteError: 7,
    errors.OutputError: 8,
}
_BAD_INPUT = 3  # argparse takes 2


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    args = make_parser().parse_args(argv)

    def run() -> int:
        from halovae.cli import commands

        return commands.run(args, argv)

    return guarded(run, logging.DEBUG if args.verbose else logging.WARNING if args.quiet else logging.INFO)


def guarded(command: Callable[[], int], level: int = logging.INFO) -> int:
    """Run a command with logging on, and turn a user's error into one line and an exit code."""
    leads = os.environ.get("RANK", "0") == "0"
    log, handler = logging.getLogger("halovae"), logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(level if leads else logging.ERROR)
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        with errors.optional_dependencies():
            return command()
    except errors.HalovaeError as error:
        if level == logging.DEBUG:
            raise
        # Rank 0 nearly always has the same error to tell, and the launcher then ends this rank while it waits.
        if not leads and _interrupted_within(seconds=5):
            return _INTERRUPTED
        print(f"halovae: error: {' '.join(str(error).split())}", file=sys.stderr)
        return next((code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)), _BAD_INPUT)
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def _terminate(number: int, frame: object) -> None:
    """Unwind once, so that partial files are removed. If that stalls, or a finalizer swallows it, the alarm ends us."""
    signal.signal(number, signal.SIG_IGN)
    signal.alarm(20)
    raise KeyboardInterrupt


def _interrupted_within(seconds: float) -> bool:
    try:
        time.sleep(seconds)
    except KeyboardInterrupt:
        return True
    return False
