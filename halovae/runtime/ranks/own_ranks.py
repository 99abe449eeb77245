"""Starts the ranks of `load(gpus=N)`. The caller's process is rank 0, and the others are children that follow it."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct

from halovae.errors import InputError, RankLostError
from halovae.runtime.ranks.bells import PipeBell
from halovae.runtime.ranks.private_group import check_transport, make_group, open_store
from halovae.runtime.ranks.wire import group_timeout

_RANK_PROGRAM = "halovae.runtime.rank_program"
_POLL_SECONDS = 0.02
_WATCH_SECONDS = 0.2
_SECONDS_TO_ABORT = 10  # it lasts as long as a graph that the caller's own thread is still capturing


class Assignment(Struct):
    """What a child reads from the first line of its input."""

    parent: int  # its process id
    folder: str  # of the store
    rank: int
    size: int
    device: str
    threads: int
    timeout: float
    bundle: str
    options: dict[str, Any]


def ready_key(rank: int) -> str:
    return f"ready/{rank}"


def devices_of_ranks(first: torch.device, ranks: int, was_named: bool) -> list[torch.device]:
    """The GPUs are `first` and those that come after it."""
    if first.type == "cpu" and was_named:
        return [first] * ranks
    check_transport(first)
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        raise InputError(f'gpus={ranks} needs as many GPUs, found {gpus}; for ranks on the CPU, pass device="cpu"')
    return [torch.device("cuda", (first.index + rank) % gpus) for rank in range(ranks)]


class OwnRanks:
    """The children end with `stop`, with this object, and with this process."""

    def __init__(self, devices: list[torch.device], timeout: float, bundle: Path, options: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="halovae-ranks-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self.watcher = _Watcher(self._children)
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._children, self.watcher, folder)
        size = len(devices)
        threads = max(torch.get_num_threads() // size, 1)
        try:
            store = open_store(folder)
            for rank in range(1, size):
                device = str(devices[rank])
                self._start(
                    Assignment(os.getpid(), str(folder), rank, size, device, threads, timeout, str(bundle), options)
                )
            self._wait_until_ready(store, group_timeout(timeout).total_seconds())
            self.group = make_group(store, 0, size, devices[0], timeout)
        except BaseException:
            self.stop()
            raise
        if devices[0].type == "cuda":
            self.watcher.start(self.group)
        self.bell = PipeBell([_input_of(child) for child in self._children])

    def _start(self, assignment: Assignment) -> None:
        """A new interpreter, unlike one of multiprocessing, does not import the caller's main module."""
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", _RANK_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))},
            start_new_session=True,  # Ctrl-C is for the caller alone
        )
        self._children.append(child)
        with suppress(BrokenPipeError):  # it has ended already, which is reported next
            _input_of(child).write(msgspec.json.encode(assignment) + b"\n")

    def _wait_until_ready(self, store: dist.Store, seconds: float) -> None:
        """Making the group would wait for a child that has died, so this comes first."""
        deadline = time.monotonic() + seconds
        for rank, child in enumerate(self._children, 1):
            while not store.check([ready_key(rank)]):
                if child.poll() is not None:
                    raise RankLostError(f"rank {rank} ended with code {child.returncode} as it started; see its output")
                if time.monotonic() > deadline:
                    raise RankLostError(f"rank {rank} did not start within {seconds:g} s")
                time.sleep(_POLL_SECONDS)


class _Watcher:
    """A thread that aborts the NCCL group when the ranks stop, or as soon as one of them dies.

    A kernel that waits for a dead rank never ends, and only the abort ends it. Meanwhile the caller's thread may be
    waiting for the GPU anywhere: in an allocation, or in a launch once CUDA's queue is full.
    """

    def __init__(self, children: list[subprocess.Popen[bytes]]) -> None:
        # Both kinds of hook are called on the watcher's thread, and must not refer to the OwnRanks.
        self.on_loss: list[Callable[[int], None]] = []  # they take the rank
        self.before_abort: list[Callable[[], None]] = []
        self._children = children
        self._is_stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, group: dist.ProcessGroup) -> None:
        self._thread = threading.Thread(target=self._watch, args=(group,), name="halovae-ranks", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_SECONDS_TO_ABORT)

    def _watch(self, group: dist.ProcessGroup) -> None:
        lost: list[int] = []
        while not lost and not self._is_stopping.wait(_WATCH_SECONDS):
            lost = [rank for rank, child in enumerate(self._children, 1) if child.poll() is not None]
        for report in self.on_loss if lost else ():
            report(lost[0])
        for child in self._children:
            child.kill()
        for prepare in self.before_abort:
            prepare()
        group.abort()


def _input_of(child: subprocess.Popen[bytes]) -> IO[bytes]:
    return cast(IO[bytes], child.stdin)


def _stop(owner: int, children: list[subprocess.Popen[bytes]], watcher: _Watcher, folder: Path) -> None:
    """The children hold nothing that is worth saving, so they are killed."""
    if os.getpid() != owner:
        return  # this is a fork, and they still serve its parent
    watcher.stop()
    for child in children:
        child.kill()
    for child in children:
        child.wait()
        _input_of(child).close()
    shutil.rmtree(folder, ignore_errors=True)
