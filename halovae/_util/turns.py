"""A lock that knows whether it is in use, and that does not hang in a forked process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from halovae.errors import BackendError


class TurnLock:
    """Lets threads take turns. The thread whose turn it is may enter again."""

    def __init__(self, survives_fork: bool) -> None:
        """`survives_fork` says that a forked process can use what the lock guards, unless that was in use."""
        self._lock = threading.RLock()
        self._depth = 0
        self._pid = os.getpid()
        self._survives_fork = survives_fork

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    def __enter__(self) -> None:
        if self.is_inherited:
            if not self._survives_fork or self._depth > 0:
                raise BackendError(
                    "this VAE belongs to the parent process: a fork cannot take over a GPU, other ranks, or a call "
                    "that is running; call `halovae.load` after the fork"
                )
            self._lock, self._pid = threading.RLock(), os.getpid()
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        self._lock.release()

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Takes the lock and yields True, unless any thread has it, this one included. It never waits."""
        if self.is_inherited or not self._lock.acquire(blocking=False):
            yield False
            return
        self._depth += 1
        try:
            yield self._depth == 1
        finally:
            self.__exit__()
