"""What the GPU tests and the benchmarks share: which backends should run on this GPU, and their engines."""

import subprocess
import sys
from pathlib import Path

import torch

from halovae.errors import BackendError
from halovae.runtime.backends.names import ONNXRUNTIME, TENSORRT, TENSORRT_RTX

# GPUs by their compute capability
_TURING = (7, 5)
_AMPERE = (8, 0)
_RTX_TARGETS = ((7, 5), (8, 0), (8, 6), (8, 9), (12, 0), (12, 1))


def why_not_applicable(backend: str | None, dtype: str | None) -> str | None:
    """Returns why the current GPU cannot run this whatever is installed, or None if it should."""
    capability = torch.cuda.get_device_capability()
    gpu = "SM{}{}".format(*capability)
    if dtype == "bfloat16" and capability < _AMPERE:
        return f"{gpu} has no bfloat16"
    if backend == TENSORRT and capability < _TURING:
        return f"TensorRT needs SM75 or later, and this is {gpu}"
    if backend == TENSORRT_RTX and capability not in _RTX_TARGETS:
        return f"TensorRT-RTX has no target for {gpu}"
    if backend == ONNXRUNTIME and str(torch.version.cuda).startswith("12."):
        return "onnxruntime-gpu is built for CUDA 13, and this torch for CUDA 12"
    return None


def build_engines(bundle: Path, backend: str, size: tuple[int, int], gpus: int = 1, tiles: int | None = None) -> None:
    """Runs `halovae build` in a process of its own, since one process can build for only one of the two TensorRTs."""
    height, width = size
    command = [sys.executable, "-m", "halovae", "build", str(bundle), "--backend", backend, "--quiet"]
    command += ["--max-size", f"{height}x{width}", "--gpus", str(gpus)]
    if tiles is not None:
        command += ["--tiles", str(tiles)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        raise BackendError(f"`halovae build` ended with exit code {finished.returncode}: {finished.stderr.strip()}")
