"""Keeps two processes from writing into one folder at the same time."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from halovae._util.files import PARTIAL_FILES

log = logging.getLogger("halovae")

LOCK = ".lock"


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Makes the folder, and locks it. Any partial file below it is then from a process that was killed, and goes."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another halovae that is writing in %s", folder)
        held = lock.acquire()
    with held:
        for path in folder.rglob(PARTIAL_FILES):
            path.unlink()
        yield
