"""Wakes the ranks that follow rank 0, which may be idle for hours.

They cannot wait in a round: it has a time limit, and under NCCL it keeps the GPU busy. So rank 0 rings before each
round of notes, with the round's number, and a follower joins a round only once it has heard that.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Protocol

import torch.distributed as dist

_CLOSED = b"closed"
_SILENT = b"-1"
_LONGEST_PAUSE = 0.005  # seconds between two looks at the store
_SECONDS_TO_LEAVE = 10.0


class Bell(Protocol):
    def ring(self, round: int) -> None:
        """Says, on rank 0, that it is about to join this round."""

    def listening(self) -> AbstractContextManager[None]:
        """A follower is within this context for as long as it follows."""

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        """Returns True once rank 0 has come to this round, or False once it has closed."""


class StoreBell:
    """Uses a key in the group's store, which is all that ranks on several hosts share. Followers poll it."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = store
        self._round_key, self._listeners_key = f"halovae/{name}/round", f"halovae/{name}/listeners"

    def ring(self, round: int) -> None:
        self._store.set(self._round_key, str(round))

    def close(self) -> bool:
        """Says that there will be no more rounds, and returns whether any rank was listening.

        It waits for those to hear it, since the store may end with this process.
        """
        self._store.set(self._round_key, _CLOSED.decode())
        had_listeners = self._listeners() > 0
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while self._listeners() > 0 and time.monotonic() < deadline:
            time.sleep(_LONGEST_PAUSE)
        return had_listeners

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._store.compare_set(self._round_key, "", _SILENT.decode())  # `get` would wait for a key that is not set
        self._store.add(self._listeners_key, 1)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the store has gone with rank 0
                self._store.add(self._listeners_key, -1)

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        started = time.monotonic()
        while (heard := self._store.get(self._round_key)) != _CLOSED:
            if int(heard) >= round:
                return True
            check_rank_0()
            time.sleep(min((time.monotonic() - started) / 100, _LONGEST_PAUSE))
        return False

    def _listeners(self) -> int:
        return self._store.add(self._listeners_key, 0)


class PipeBell:
    """Uses a pipe from rank 0 to each rank that it has started. A follower has the reading end of its own."""

    def __init__(self, pipes: Sequence[IO[bytes]]) -> None:
        self._pipes = pipes

    def ring(self, round: int) -> None:
        for pipe in self._pipes:
            with suppress(BrokenPipeError):  # the round will show that the rank is lost
                pipe.write(b"%d\n" % round)

    def listening(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        (pipe,) = self._pipes
        return any(int(line) >= round for line in pipe)
