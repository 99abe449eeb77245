"""Watches the processes of the ranks on this host. NCCL does not notice when one of them dies."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil


class ProcessName(NamedTuple):
    host: str
    pid: int
    started: float  # tells it from a process that has the same number in another container


def own_process_name() -> ProcessName:
    process = psutil.Process()
    return ProcessName(socket.gethostname(), process.pid, process.create_time())


class PeerProcesses:
    def __init__(self, names: Mapping[int, ProcessName]) -> None:
        """Takes each peer's name, by rank, while all of them run. It leaves out those that it cannot see."""
        self._by_rank: dict[int, psutil.Process] = {}
        for rank, name in names.items():
            with suppress(psutil.Error):
                process = psutil.Process(name.pid)
                if name.host == socket.gethostname() and process.create_time() == name.started:
                    self._by_rank[rank] = process

    def ended(self) -> list[int]:
        """Returns the ranks whose processes are gone."""
        return [rank for rank in self._by_rank if self.has_ended(rank)]

    def has_ended(self, rank: int) -> bool:
        try:
            return rank in self._by_rank and self._by_rank[rank].status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
