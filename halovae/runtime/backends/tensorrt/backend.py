"""The tensorrt and tensorrt-rtx backends."""

from collections.abc import Mapping
from pathlib import Path

import torch

from halovae._util.files import system_reason
from halovae.bundle.engine_records import Build, Limits, build_command
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError
from halovae.runtime.backends.base import Backend, StageFunction, require
from halovae.runtime.backends.names import TENSORRT_MODULES, TENSORRT_RTX
from halovae.runtime.backends.tensorrt.builds import best_build, usable_builds
from halovae.runtime.backends.tensorrt.engine import EngineFunction, Runtime
from halovae.runtime.backends.tensorrt.library import gpu_name
from halovae.runtime.planning.geometry import Geometry


class TensorRT(Backend):
    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        super().__init__(name, bundle, device)
        trt = require(TENSORRT_MODULES[name], extra=name)
        self._builds = usable_builds(bundle, name, trt.__version__, gpu_name(device))
        self._runtime = Runtime(name, trt)

    @classmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        require(TENSORRT_MODULES[name], extra=name)
        if device.type == "cuda":
            return
        if name == TENSORRT_RTX:
            problem = f"{name} builds engines with no GPU, but needs a CUDA device to run them"
        else:
            problem = f"{name} needs a CUDA device"
        raise BackendError(f"{problem}, and this is {device}; on a CPU use onnxruntime")

    def channels_last(self, spec: TensorSpec) -> bool:
        return spec.channels_last

    def stream_handle(self) -> int:
        assert self.stream is not None
        return self.stream.cuda_stream

    def limits(self, part: PartName, geometry: Geometry) -> Limits:
        build = best_build(self._builds, part, geometry)
        if build is None:
            raise self._beyond_the_engines(geometry)
        return build.limits[part]

    def scratch(self, stages: Mapping[str, Stage], limits: Limits | None) -> int:
        """Returns the most that any of the engines needs, since they run in turn. It loads them to ask."""
        needs = []
        for function in self.stage_functions(stages, limits).values():
            assert isinstance(function, EngineFunction)
            needs.append(function.scratch_bytes)
        return max(needs)

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        build, path = self._find_engine(key, limits)
        try:
            engine = self._runtime.load_engine(path, stage)
        except OSError as error:
            reason = system_reason(error)
            raise BackendError(f"cannot read {path}: {reason}; run {build.command(self.bundle)}") from error
        except BackendError as error:  # the file matches its hash, so a new build would keep it unless it is deleted
            raise BackendError(f"{error}; delete {path.parent} and run {build.command(self.bundle)}") from error
        return EngineFunction(self._runtime, stage, engine, self.stream_handle())

    def _find_engine(self, key: str, limits: Limits | None) -> tuple[Build, Path]:
        """Returns the build that has this stage's engine with these limits, and the engine's file."""
        for build in self._builds:
            for part, engines in build.engines.items():
                if build.limits[part] == limits and key in engines:
                    return build, self.bundle.path / engines[key].path
        raise LookupError(f"no build has an engine for stage {key} with {limits}")

    def _beyond_the_engines(self, geometry: Geometry) -> InputError:
        manifest = self.bundle.manifest
        stride = manifest.traits.stride
        height, width = manifest.oriented(geometry.full * stride, geometry.across * stride)
        built_for = []
        for build in self._builds:
            max_height, max_width = build.max_size
            built_for.append(f"{max_height}x{max_width} ({build.strategy})")
        return InputError(
            f"{height}x{width} is beyond the engines, which were built for {', '.join(built_for)}; "
            f"run {build_command(self.bundle, self.name, (height, width), geometry.ranks)}"
        )
