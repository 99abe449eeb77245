"""Runs programs against a deadline, and writes what they print into the report as soon as each ends."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from halovae._util.files import write_atomically

ROOT = Path(__file__).parents[2]
_SECONDS_TO_STOP = 15  # after an interrupt, pytest still prints what has failed so far
_STDERR_CHARACTERS = 4000  # of the end of a failed program's standard error


class _Outcome(NamedTuple):
    printed: str
    failure: str | None = None


class Report:
    def __init__(self, path: Path, seconds: float | None) -> None:
        """All programs have ended after `seconds`, if that is given."""
        self._path, self._text = path, ""
        self._started = time.monotonic()
        self._deadline = None if seconds is None else self._started + seconds - _SECONDS_TO_STOP
        self.failures = 0
        # A shell's background job ignores this signal, and the programs would inherit that.
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def write(self, text: str) -> None:
        self._text += text + "\n"
        write_atomically(self._path, self._text.encode())

    def section(
        self, title: str, programs: Sequence[Sequence[str]], header: str | None = None, at_once: bool = False
    ) -> None:
        """Each program is arguments to python. With a `header` they print Markdown, and otherwise plain text."""
        print(f"{time.monotonic() - self._started:4.0f} s  {title}", flush=True)
        self.write(f"\n## {title}\n\n{'```' if header is None else header}")
        with ThreadPoolExecutor(len(programs) if at_once else 1) as threads:
            failures = []
            for arguments, outcome in zip(programs, threads.map(self._run, programs), strict=True):
                if outcome.printed.strip():
                    self.write(outcome.printed.rstrip())
                if outcome.failure is not None:
                    failures.append(f"\n**Failed:** `python {shlex.join(arguments)}` {outcome.failure}")
        self.write("\n".join(["```" if header is None else "", *failures]))
        self.failures += len(failures)

    def _run(self, arguments: Sequence[str]) -> _Outcome:
        seconds = None if self._deadline is None else self._deadline - time.monotonic()
        if seconds is not None and seconds <= 0:
            return _Outcome("", "did not start, for lack of time.")
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])  # halovae need not be installed
        with subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                printed, errors = process.communicate(timeout=seconds)
            except subprocess.TimeoutExpired:
                return _Outcome(_stop(process), "was stopped, for lack of time.")
        if process.returncode == 0:
            return _Outcome(printed)
        return _Outcome(printed, f"ended with code {process.returncode}.\n\n```\n{errors[-_STDERR_CHARACTERS:]}\n```")


def _stop(process: subprocess.Popen[str]) -> str:
    """Ends a program and all that it has started. Returns what it has printed."""
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=_SECONDS_TO_STOP - 1)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    return process.communicate()[0]
