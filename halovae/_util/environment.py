"""The versions and hardware that a report should name."""

import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from halovae._util.version import __version__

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
