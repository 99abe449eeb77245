"""Decides which GPUs a build is for, from the one that is visible."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from halovae.errors import BackendError
from halovae.runtime.backends.names import TENSORRT, TENSORRT_RTX
from halovae.runtime.backends.tensorrt.library import Gpu, gpu_of

log = logging.getLogger("halovae")

# A run takes 95% of what is free, and the CUDA context and any display have had their share by then.
_USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Target:
    gpu: str | None  # as a build's record states it
    visible: Gpu | None

    @property
    def default_budget(self) -> int | None:
        """The bytes that a run can count on. They do not depend on what is free now, so that a build can resume."""
        if self.visible is None:
            return None
        mebibytes = int(_USABLE_SHARE * self.visible.memory) // 2**20
        return mebibytes * 2**20


def visible_gpu() -> Gpu | None:
    return gpu_of(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None


def choose_target(trt: Any, backend: str, dtypes: Collection[str], portable: bool) -> Target:
    """Raises BackendError if the engines cannot be built here, or could not run where they are meant to."""
    visible = visible_gpu()
    gpu = _rtx_gpu(trt, visible, portable) if backend == TENSORRT_RTX else _regular_gpu(trt, visible, portable)
    if gpu is not None and visible is not None and "bfloat16" in dtypes and not visible.is_ampere_or_later:
        raise BackendError(f"{visible} has no bfloat16; export with --dtype float32, or float16 if the model allows")
    return Target(gpu, visible)


def _rtx_gpu(trt: Any, visible: Gpu | None, portable: bool) -> str | None:
    if portable or visible is None:
        return None
    if hasattr(trt.ComputeCapability, visible.architecture.upper()):
        return visible.architecture
    log.warning("%s has no target for %s, so it builds portable engines; try %s", TENSORRT_RTX, visible, TENSORRT)
    return None


def _regular_gpu(trt: Any, visible: Gpu | None, portable: bool) -> str | None:
    major, minor = (int(number) for number in trt.__version__.split(".")[:2])
    if (major, minor) < (10, 9):
        raise BackendError(f"TensorRT 10.9 or later is needed, found {trt.__version__}")
    if visible is None:
        raise BackendError("tensorrt builds on the GPU that it is for, and there is none; tensorrt-rtx needs none")
    if not portable:
        return str(visible)
    if not visible.is_ampere_or_later:
        raise BackendError(f"tensorrt builds portable engines only on Ampere or later, and this is {visible}")
    return None
