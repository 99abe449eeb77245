"""The ranks' processes: their devices and their group, and how they are started, watched and woken."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, cast

import msgspec
import psutil
import torch
import torch.distributed as dist
from msgspec import Struct

from halovae._util.devices import has_native_allocator
from halovae.errors import BackendError, InputError, RankLostError


def group_timeout(timeout: float) -> timedelta:
    """Returns the limit for a group that we make. At that limit torch ends the process, so ours must come well before.

    A round can be queued for one timeout before the host starts to wait for it. Ranks also start at their own pace.
    """
    return timedelta(seconds=2 * timeout + 60)


def library_of(group: dist.ProcessGroup, device_type: str) -> str | None:
    """Returns the library by which `group` sends this device type's tensors from one rank to another, if any."""
    entries = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    library = dict(entry.split(":") for entry in entries).get(device_type)
    if device_type == "cuda" and library == "gloo":
        return None  # gloo takes CUDA tensors only in collectives
    return library


def _check_library(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"several ranks run on CUDA devices or on the CPU, not on {device}")
    if device.type == "cpu":
        return
    if not dist.is_nccl_available():
        raise BackendError("several GPUs need NCCL, which this torch lacks; use one GPU, with `tiles` for large frames")
    if _is_second_nccl_backend() and not has_native_allocator():
        raise BackendError(
            f"in torch {torch.__version__}, several GPUs need torch's own allocator, and this program has chosen "
            f"{torch.cuda.get_allocator_backend()}; start ComfyUI with --disable-cuda-malloc, "
            "or take `backend` out of PYTORCH_ALLOC_CONF and PYTORCH_CUDA_ALLOC_CONF"
        )


def _is_second_nccl_backend() -> bool:
    """Whether ProcessGroupNCCL is the class of torch 2.16, which connects as it is made and hooks the allocator."""
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


def open_store(folder: Path) -> dist.Store:
    """Opens the file through which the ranks find each other. Unlike a port, only its owner can open it."""
    return dist.FileStore(str(folder / "store"))


def make_group(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> dist.ProcessGroup:
    """Makes a group that torch.distributed knows nothing of, so that the caller's own are left alone."""
    store.set_timeout(group_timeout(timeout))
    group = dist.ProcessGroup(store, rank, size)
    if device.type == "cuda":
        kind, backend = dist.ProcessGroup.BackendType.NCCL, _nccl(store, rank, size, device, timeout)
    else:
        kind, backend = dist.ProcessGroup.BackendType.GLOO, _gloo(store, rank, size, timeout)
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_default_backend(kind)
    return group


def _gloo(store: dist.Store, rank: int, size: int, timeout: float) -> torch._C._distributed_c10d.Backend:
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    options._timeout = group_timeout(timeout)
    return dist.ProcessGroupGloo(store, rank, size, options)


def _nccl(
    store: dist.Store, rank: int, size: int, device: torch.device, timeout: float
) -> torch._C._distributed_c10d.Backend:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = group_timeout(timeout)
    # Without its device, the second backend would connect on the GPU that has the rank's number.
    binding = {"device_id": device} if _is_second_nccl_backend() else {}
    with _environment(_nccl_settings()), torch.cuda.device(device):
        backend = dist.ProcessGroupNCCL(store, rank, size, options, **binding)
        backend.eager_connect_single_device(device)  # NCCL reads its settings as it connects
    return backend


def _nccl_settings() -> dict[str, str]:
    """Returns NCCL's environment.

    NCCL chooses its network interface once in a process, so that is loopback only if the host needs no other.
    """
    settings = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}  # or a lost rank would make torch end the caller's process
    job_spans_machines = os.environ.get("WORLD_SIZE", "1") != os.environ.get("LOCAL_WORLD_SIZE", "1")
    if "NCCL_SOCKET_IFNAME" not in os.environ and not job_spans_machines:
        settings["NCCL_SOCKET_IFNAME"] = "lo"
    return settings


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def resolve_device(device: str | torch.device | None, group: dist.ProcessGroup | None = None) -> torch.device:
    """Returns the named device, which must exist. The default is the current GPU, if the group can reach one."""
    if device is None:
        use_gpu = torch.cuda.is_available() and (group is None or library_of(group, "cuda") is not None)
        device = "cuda" if use_gpu else "cpu"
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"unknown device {device!r}; name one like cpu, cuda or cuda:1") from error
    if resolved.type == "cpu":
        return torch.device("cpu")

    count = _device_count(resolved.type)
    if (resolved.index or 0) >= count:
        raise InputError(f"there is no device {resolved}: torch {torch.__version__} sees {count} of that kind")
    if resolved.index is None:
        return torch.device(resolved.type, torch.accelerator.current_device_index())
    return resolved


def _device_count(device_type: str) -> int:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device_type:
        return 0
    return torch.accelerator.device_count()


_CLOSED = b"closed"
_NO_ROUND = b"-1"
_LONGEST_PAUSE = 0.005  # seconds between two looks at the store
_SECONDS_TO_LEAVE = 10.0


class Wakeup(Protocol):
    """Wakes the ranks that follow rank 0, which may be idle for hours.

    They cannot wait in a round: it has a time limit, and under NCCL it keeps the GPU busy. So rank 0 notifies them
    before each agreement, with its number, and a follower joins one only after that.
    """

    def notify(self, round: int) -> None:
        """Says, on rank 0, that it is about to join this round."""

    def listening(self) -> AbstractContextManager[None]:
        """A follower is within this context for as long as it follows."""

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        """Returns True once rank 0 has come to this round, or False once it has closed."""


class StoreWakeup:
    """Uses a key in the group's store, which is all that ranks on several hosts share. Followers poll it."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._store = store
        self._round_key, self._listeners_key = f"halovae/{name}/round", f"halovae/{name}/listeners"

    def notify(self, round: int) -> None:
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
        self._store.compare_set(self._round_key, "", _NO_ROUND.decode())  # `get` would wait for a key that is not set
        self._store.add(self._listeners_key, 1)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # the store has gone with rank 0
                self._store.add(self._listeners_key, -1)

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        started = time.monotonic()
        while (latest := self._store.get(self._round_key)) != _CLOSED:
            if int(latest) >= round:
                return True
            check_rank_0()
            time.sleep(min((time.monotonic() - started) / 100, _LONGEST_PAUSE))
        return False

    def _listeners(self) -> int:
        return self._store.add(self._listeners_key, 0)


class PipeWakeup:
    """Uses a pipe from rank 0 to each rank that it has started. A follower has the reading end of its own."""

    def __init__(self, pipes: Sequence[IO[bytes]]) -> None:
        self._pipes = pipes

    def notify(self, round: int) -> None:
        for pipe in self._pipes:
            with suppress(BrokenPipeError):  # the round will show that the rank is lost
                pipe.write(b"%d\n" % round)

    def listening(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, round: int, check_rank_0: Callable[[], None]) -> bool:
        (pipe,) = self._pipes
        return any(int(line) >= round for line in pipe)


class ProcessName(NamedTuple):
    host: str
    pid: int
    started: float  # tells it from a process that has the same number in another container


def own_process_name() -> ProcessName:
    process = psutil.Process()
    return ProcessName(socket.gethostname(), process.pid, process.create_time())


class PeerProcesses:
    """Watches the processes of the ranks on this host. NCCL does not notice when one of them dies."""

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
    """Returns a device for each rank: `first`, and the GPUs that come after it."""
    if first.type == "cpu" and was_named:
        return [first] * ranks
    _check_library(first)
    gpus = torch.cuda.device_count()
    if gpus < ranks:
        raise InputError(f'gpus={ranks} needs as many GPUs, found {gpus}; for ranks on the CPU, pass device="cpu"')
    return [torch.device("cuda", (first.index + rank) % gpus) for rank in range(ranks)]


class OwnRanks:
    """Starts the other ranks of `load(gpus=N)`, as children that follow this process.

    They end with `stop`, with this object, and with this process.
    """

    def __init__(self, devices: list[torch.device], timeout: float, bundle: Path, options: dict[str, Any]) -> None:
        folder = Path(tempfile.mkdtemp(prefix="halovae-ranks-"))
        self._children: list[subprocess.Popen[bytes]] = []
        self.watcher = _Watcher(self._children)
        afterwards = ExitStack()
        afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
        self.stop = weakref.finalize(self, _stop, os.getpid(), self._children, self.watcher, afterwards)
        size = len(devices)
        threads = max(torch.get_num_threads() // size, 1)
        if devices[0].type == "cpu":  # the ranks compute on the same cores, so this one too takes only its share
            afterwards.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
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
        self.wakeup = PipeWakeup([_input_of(child) for child in self._children])

    def _start(self, assignment: Assignment) -> None:
        """Starts a new interpreter. One of multiprocessing would import the caller's main module."""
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
        """Waits until every child has started. Making the group would wait for one that has died."""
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


def _stop(owner: int, children: list[subprocess.Popen[bytes]], watcher: _Watcher, afterwards: ExitStack) -> None:
    """Kills the children, which hold nothing that is worth saving."""
    if os.getpid() != owner:
        return  # this is a fork, and they still serve its parent
    watcher.stop()
    for child in children:
        child.kill()
    for child in children:
        child.wait()
        _input_of(child).close()
    afterwards.close()
