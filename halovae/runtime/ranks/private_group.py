"""Makes a process group that torch.distributed knows nothing of, so that the caller's own groups are left alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist

from halovae._util.devices import has_native_allocator
from halovae.errors import BackendError
from halovae.runtime.ranks.wire import group_timeout


def check_transport(device: torch.device) -> None:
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
    """From torch 2.16, ProcessGroupNCCL is a new class. It connects as it is made, and hooks into torch's allocator."""
    return dist.ProcessGroupNCCL is getattr(dist, "ProcessGroupNCCL2", None)


def open_store(folder: Path) -> dist.Store:
    """The ranks find each other through a file. Unlike a port, only its owner can open it."""
    return dist.FileStore(str(folder / "store"))


def make_group(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> dist.ProcessGroup:
    """Every rank calls this."""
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
    """NCCL chooses its network interface once in a process. So it is loopback only if the host needs no other."""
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
