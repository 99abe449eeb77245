"""torch's devices: which is current, what memory is free, how exactly they compute, and what they are called."""

import os
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from halovae._util.overrides import attribute_set, shared_by_threads
from halovae._util.version import __version__

_NO_GPU = -1  # with this, torch.cuda.device changes nothing
_AMPERE = (8, 0)
_DEFAULT_POOL = (0, 0)  # of torch's allocator; the others belong to CUDA graphs

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


class _CgroupNames(NamedTuple):
    """What one version of Linux's control groups calls its files, and its counts of cached files."""

    folder: str
    limit: str
    usage: str
    cached: tuple[str, ...]


# By the controllers that /proc/self/cgroup lists: none for version 2, and "memory" for version 1.
_CGROUP_NAMES = {
    "": _CgroupNames("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupNames(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def as_current_gpu(device: torch.device) -> torch.cuda.device:
    """Returns a context manager within which `device` is the current GPU. For any other device it does nothing."""
    return torch.cuda.device(device if device.type == "cuda" else _NO_GPU)


def lacks_bfloat16(device: torch.device) -> bool:
    """Whether this is a GPU before Ampere. torch emulates bfloat16 there, and does not use cuDNN for it."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < _AMPERE


def has_native_allocator() -> bool:
    """Whether torch manages the GPUs' memory itself, as it does by default. ComfyUI chooses cudaMallocAsync."""
    return torch.cuda.get_allocator_backend() == "native"


def usable_cores() -> int:
    """Returns the cores that this process may run on, which a batch job may have limited."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_bytes(device: torch.device, stream: torch.cuda.Stream | None = None, graph_pool: Any = None) -> int:
    """Returns what this process could still allocate. On a GPU that is for work on `stream` and in `graph_pool`."""
    if device.type != "cuda":
        return min([int(psutil.virtual_memory().available), *_room_in_cgroups()])
    free, _ = torch.cuda.mem_get_info(device)
    if not has_native_allocator():
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

    for segment in torch.cuda.memory_snapshot(include_traces=False):
        if segment["device"] == device.index and segment["segment_pool_id"] in (_DEFAULT_POOL, graph_pool):
            # The gaps in a segment that is partly in use serve only the stream that it belongs to.
            can_be_given_back = segment["active_size"] == 0 or segment["is_expandable"]
            if can_be_given_back or (stream is not None and segment["stream"] == stream.cuda_stream):
                free += segment["total_size"] - segment["active_size"]
    return free


def _room_in_cgroups() -> list[int]:
    """Returns the bytes that are left under each limit on this process, such as a container's or a batch job's."""
    rooms = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", maxsplit=2)
        if names := _CGROUP_NAMES.get(controllers):
            own = Path(path.lstrip("/"))
            folders = [_CGROUPS / names.folder / group for group in (own, *own.parents)]
            rooms += [_room_in(folder, names) for folder in folders if _has_a_limit(folder / names.limit)]
    return rooms


def _has_a_limit(file: Path) -> bool:
    return file.exists() and file.read_text().strip() != "max"


def _room_in(folder: Path, names: _CgroupNames) -> int:
    """Cached files count as free, since Linux drops them before it ends a process."""
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    used = int((folder / names.usage).read_text()) - sum(int(counts[name]) for name in names.cached)
    return max(int((folder / names.limit).read_text()) - used, 0)


# Precision

_backends: Any = torch.backends  # its settings have no type annotations
_TRUE_FLOAT32 = ("ieee", "none")


@contextmanager
def full_precision() -> Iterator[None]:
    """Makes convolutions and matrix products compute in true float32. The settings belong to the whole process.

    torch has an old and a new interface for TF32. Reading the old one raises while the two disagree, so both are set.
    """
    with exact_products(), _exact_convolutions():
        yield


@shared_by_threads
@contextmanager
def exact_products() -> Iterator[None]:
    """Makes matrix products sum in float32, from unrounded operands. With torch's defaults, it changes nothing."""
    settings = (_backends.cuda.matmul, _backends.mkldnn.matmul)
    with ExitStack() as undo:
        if _backends.cuda.matmul.allow_fp16_accumulation:
            undo.enter_context(attribute_set(_backends.cuda.matmul, "allow_fp16_accumulation", False))
        if any(setting.fp32_precision not in _TRUE_FLOAT32 for setting in settings):
            _restore_at_the_end(settings, undo)
            with suppress(RuntimeError):  # the host uses only the new interface
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")  # it sets the new interface too
        yield


@shared_by_threads
@contextmanager
def _exact_convolutions() -> Iterator[None]:
    """Stops cuDNN from rounding float32 operands to ten bits (TF32), which it does by default."""
    settings = (_backends.cudnn.conv, _backends.cudnn.rnn)
    with ExitStack() as undo:
        if _backends.cudnn.conv.fp32_precision not in _TRUE_FLOAT32:
            _restore_at_the_end(settings, undo)
            with suppress(RuntimeError):  # the host uses only the new interface
                undo.enter_context(attribute_set(_backends.cudnn, "allow_tf32", False))
            for setting in settings:
                setting.fp32_precision = "ieee"
        yield


def _restore_at_the_end(settings: tuple[Any, ...], undo: ExitStack) -> None:
    for setting in settings:
        undo.callback(setattr, setting, "fp32_precision", setting.fp32_precision)


# Reports

_PACKAGES = (
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "tensorrt",
    "tensorrt-cu12",
    "tensorrt-rtx",
    "tensorrt-rtx-cu12",
    "triton",
    "triton-windows",
    "triton-rocm",
    "pytorch-triton-rocm",
)


def describe_host(device: torch.device) -> dict[str, str]:
    """Returns the hardware and the versions that a report should name."""
    versions = {"halovae": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor()
    return {"hardware": hardware, "versions": ", ".join(f"{name} {version}" for name, version in versions.items())}


def _processor() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        line = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
        name = line.partition(":")[2].strip()
    return f"{name}, {torch.get_num_threads()} threads"
