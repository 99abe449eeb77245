"""Holds the pieces of a result between the VAE's thread and a client that may be slow."""

import os
import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple

import torch
from torch import Tensor

from halovae.integrations.server.calls import bytes_of

_BYTES_IN_MEMORY = 128 * 1024**2


class AbandonedError(Exception):
    """Nobody wants the result any more."""


class _OnDisk(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Spool:
    """Holds the pieces of a result until its client takes them, so that the VAE never waits for a client.

    One thread puts, and another iterates. If the second falls far behind, pieces wait in a nameless file.
    """

    def __init__(self) -> None:
        self._entries: queue.SimpleQueue[Tensor | _OnDisk | Exception | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards the three below
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._is_closed = False

    @property
    def is_wanted(self) -> bool:
        return not self._is_closed

    def check_wanted(self) -> None:
        if self._is_closed:
            raise AbandonedError

    def put(self, piece: Tensor) -> None:
        with self._lock:
            self.check_wanted()
            if self._bytes_in_memory < _BYTES_IN_MEMORY:
                self._bytes_in_memory += piece.nbytes
                self._entries.put(piece)
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="halovae-")  # noqa: SIM115, as it outlives this call
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(bytes_of(piece))
            self._entries.put(_OnDisk(offset, piece.shape, piece.dtype))

    def end(self, error: Exception | None = None) -> None:
        """Ends the result. The reader gets any error after the pieces that came before it."""
        if not self._is_closed:
            self._entries.put(error)

    def __iter__(self) -> Iterator[Tensor]:
        while (entry := self._entries.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            yield self._taken(entry)

    def _taken(self, entry: Tensor | _OnDisk) -> Tensor:
        with self._lock:
            self.check_wanted()
            if isinstance(entry, Tensor):
                self._bytes_in_memory -= entry.nbytes
                return entry
            assert self._file is not None
            piece = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            self._file.seek(entry.offset)
            self._file.readinto(bytes_of(piece))  # type: ignore[attr-defined]
            return piece

    def close(self) -> None:
        """Drops the pieces, and makes both threads raise AbandonedError."""
        with self._lock:
            self._is_closed = True
            if self._file is not None:
                self._file.close()
        with suppress(queue.Empty):
            while True:
                self._entries.get_nowait()
        self._entries.put(AbandonedError())
