"""Makes a process group that torch.distributed knows nothing of, so that the caller's own groups are left alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from halovae.errors import BackendError
from halovae.runtime.ranks.wire import group_timeout

_NCCL_SETTINGS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # or a lost rank would make torch's watchdog end the caller's process
}


def check_transport(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"several ranks run on CUDA devices or on the CPU, not on {device}")
    if device.type == "cuda" and not dist.is_nccl_available():
        raise BackendError("several GPUs need NCCL, which this torch lacks; use one GPU, with `tiles` for large frames")


def open_store(folder: Path) -> dist.Store:
    """The ranks find each other through a file. Unlike a port, only its owner can open it."""
    return dist.FileStore(str(folder / "store"))


def make_group(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> dist.ProcessGroup:
    """Every rank calls this. The group's sockets are on the loopback interface."""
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
    with _environment(_NCCL_SETTINGS), torch.cuda.device(device):
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
        backend.eager_connect_single_device(device)  # NCCL reads its settings as it connects
    return backend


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
