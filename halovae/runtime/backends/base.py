"""What the executor needs of a backend."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor

from halovae.bundle import Bundle
from halovae.engines import Limits
from halovae.errors import BackendError
from halovae.manifest import Stage
from halovae.runtime.geometry import Geometry
from halovae.traits import PartName

# Enqueues a stage on the backend's stream: (inputs, outputs, scratch).
Kernel: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], None]


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"cannot import {module} ({error}); install halovae with its [{extra}] extra") from error


class Backend(ABC):
    """The constructor raises BackendError if the backend cannot run this bundle on this device."""

    channels_last = False  # for the tensors whose spec allows it
    fixed_addresses = False  # it wants each call's tensors at the same addresses in every chunk

    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        self.name, self.bundle, self.device = name, bundle, device
        # Never the default stream, on which TensorRT may synchronise the whole device.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._kernels: dict[tuple[str, Limits | None], tuple[Kernel, int]] = {}

    @abstractmethod
    def load(self, key: str, stage: Stage, limits: Limits | None) -> Kernel: ...

    def limits(self, part: PartName, geometry: Geometry) -> Limits | None:
        """The limits of the engines that will serve this size, if the backend has any."""
        return None

    def scratch(self, stages: Mapping[str, Stage], limits: Limits | None) -> int | None:
        """The bytes of scratch that these stages want from the pool, or None if the backend finds its own."""
        return None

    def kernel(self, key: str, stage: Stage, limits: Limits | None) -> Kernel:
        if (key, limits) not in self._kernels:
            self._kernels[key, limits] = self.load(key, stage, limits), stage.weight_bytes
        return self._kernels[key, limits][0]

    def weight_bytes(self, besides: tuple[Mapping[str, Stage], Limits | None] = ({}, None)) -> int:
        """Of the stages that are loaded."""
        stages, limits = besides
        return sum(size for (key, own), (_, size) in self._kernels.items() if key not in stages or own != limits)

    def release(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        self._kernels.clear()
