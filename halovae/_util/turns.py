"""A lock that knows whether it is in use, and that does not hang in a forked process."""

import os
import threading

from halovae.errors import BackendError


class TurnLock:
    """Lets threads take turns. The thread whose turn it is may enter again."""

    def __init__(self, survives_fork: bool) -> None:
        """`survives_fork` says that a forked process can use what the lock guards, unless that was in use."""
        self._lock = threading.RLock()
        self._depth = 0
        self._owner: int | None = None  # the thread whose turn it is
        self._pid = os.getpid()
        self._survives_fork = survives_fork

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    def __enter__(self) -> None:
        if self.is_inherited:
            if not self._survives_fork or self._depth > 0:
                raise BackendError(
                    "this VAE belongs to the parent process: a fork cannot take over a GPU, other ranks, or a call "
                    "that is running; call `halovae.load` after the fork"
                )
            self._lock, self._pid = threading.RLock(), os.getpid()
        self._lock.acquire()
        self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._owner = None
        self._lock.release()
