"""Progress of long work: a bar on a terminal, plain lines in a log, and nothing unless halovae logs at INFO."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

log = logging.getLogger("halovae")

_LINE_INTERVAL = 10.0  # seconds


@contextmanager
def progress(title: str, total: int | None, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that takes the number of units just finished."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        with tqdm(desc=title, total=total, unit=f" {unit}") as bar:
            yield bar.update
        return
    done, started = 0, time.monotonic()
    reported = started

    def advance(count: int) -> None:
        nonlocal done, reported
        done += count
        if time.monotonic() - reported >= _LINE_INTERVAL:
            reported = time.monotonic()
            log.info("%s: %d%s %s", title, done, f" of {total}" if total else "", unit)

    yield advance
    log.info("%s: %d %s in %.1f s", title, done, unit, time.monotonic() - started)
