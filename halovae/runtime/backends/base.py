"""What the executor needs of a backend."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor

from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.sizes import Sizes
from halovae.bundle.traits import PartName
from halovae.errors import BackendError
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.geometry import Geometry

# Enqueues a stage on the backend's stream: (inputs, outputs, scratch, the values of the manifest's symbols).
StageFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor, Sizes], None]


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"cannot import {module} ({error}); install halovae with its [{extra}] extra") from error


class Backend(ABC):
    """The constructor raises BackendError if the backend cannot run this bundle on this device."""

    fixed_addresses = False  # it wants each call's tensors at the same addresses in every chunk
    footprint: Footprint = UNFUSED

    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        self.name, self.bundle, self.device = name, bundle, device
        # Never the default stream, on which TensorRT may synchronise the whole device.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._loaded: dict[tuple[str, Limits | None], tuple[StageFunction, Stage]] = {}

    @abstractmethod
    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction: ...

    def channels_last(self, spec: TensorSpec) -> bool:
        """Whether the stages want this tensor with its channels last in memory."""
        return False

    def store(self, result: Tensor, band: Tensor, clamp: tuple[float, float] | None, not_finite: Tensor) -> None:
        """Copy a band of the last stage's output, clamped. First set `not_finite` to 1 if it holds NaN or infinity."""
        not_finite.masked_fill_(~torch.stack(band.aminmax()).isfinite().all(), 1)
        result.copy_(band)
        if clamp is not None:
            result.clamp_(*clamp)

    def limits(self, part: PartName, geometry: Geometry) -> Limits | None:
        """The limits of the engines that will serve this size, if the backend has any."""
        return None

    def scratch(self, stages: Mapping[str, Stage], limits: Limits | None) -> int | None:
        """The bytes of scratch that these stages want from the pool, or None if the backend finds its own."""
        return None

    def stage_function(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        if (key, limits) not in self._loaded:
            self._loaded[key, limits] = self.load(key, stage, limits), stage
        return self._loaded[key, limits][0]

    def stage_functions(self, stages: Mapping[str, Stage], limits: Limits | None) -> dict[str, StageFunction]:
        return {key: self.stage_function(key, stage, limits) for key, stage in stages.items()}

    def weight_bytes(self, besides: tuple[Mapping[str, Stage], Limits | None] = ({}, None)) -> int:
        """What the loaded stages hold beyond what the stages `besides` need."""
        wanted, limits = besides
        others = [stage for (key, own), (_, stage) in self._loaded.items() if key not in wanted or own != limits]
        return self.footprint.weight_bytes([*others, *wanted.values()]) - self.footprint.weight_bytes(wanted.values())

    def release(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()
        self._loaded.clear()
