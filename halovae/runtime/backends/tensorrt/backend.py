"""The tensorrt and tensorrt-rtx backends."""

import weakref
from pathlib import Path

import torch

from halovae._util.devices import as_current_gpu
from halovae._util.files import cache_folder, system_reason
from halovae.bundle.engine_records import Build, Limits, build_command
from halovae.bundle.folder import digest
from halovae.bundle.manifest import Sizes, Stage, TensorSpec
from halovae.bundle.traits import PartName
from halovae.errors import BackendError
from halovae.runtime.backends.base import Backend, StageFunction, require
from halovae.runtime.backends.names import TENSORRT_MODULES, TENSORRT_RTX
from halovae.runtime.backends.tensorrt.builds import BeyondEnginesError, best_build, usable_builds
from halovae.runtime.backends.tensorrt.library import gpu_of
from halovae.runtime.backends.tensorrt.runtime import EngineFunction, EngineRuntime, RtxRuntime
from halovae.runtime.planning.division import Geometry
from halovae.runtime.planning.footprint import Footprint, RecordedScratch
from halovae.runtime.planning.plan import PlanRequest


class TensorRT(Backend):
    needs_engines = True

    def __post_init__(self) -> None:
        super().__post_init__()
        name, bundle = self.name, self.bundle
        trt = require(TENSORRT_MODULES[name], extra=name)
        gpu = gpu_of(self.device)
        with as_current_gpu(self.device):  # TensorRT looks at the current one
            if name == TENSORRT_RTX:
                cache_name = digest([bundle.id, trt.__version__, str(gpu)])[:20]
                self._runtime: EngineRuntime = RtxRuntime(trt, cache_folder() / name / f"{cache_name}.cache")
            else:
                self._runtime = EngineRuntime(name, trt)
            self._builds = usable_builds(bundle, name, self._runtime, gpu)
        self.footprint = Footprint()  # each build has its own; this one speaks for all of them
        built_limits = [limits for build in self._builds for limits in build.limits.values()]
        self.footprint.takes_long_chunks = any(limits.chunk_length > 1 for limits in built_limits)
        # The planner knows a footprint by its identity, so it can reuse a plan only if it gets the same one again.
        self._asked: dict[tuple[PartName, Limits | None], Footprint] = {}
        self._predicted: dict[tuple[PartName, Limits | None], Footprint] = {}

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
        if build is not None:
            return build.limits[part]
        stride = self.bundle.manifest.traits.stride
        height, width = self.bundle.manifest.oriented(geometry.full * stride, geometry.across * stride)
        built_for = [f"{build.max_size[0]}x{build.max_size[1]} ({build.strategy})" for build in self._builds]
        raise BeyondEnginesError(
            f"{height}x{width} is beyond the engines, which were built for {', '.join(built_for)}; "
            f"run {build_command(self.bundle, self.name, (height, width), geometry.ranks)}"
        )

    def exact_footprint(self, request: PlanRequest) -> Footprint:
        part, limits = request.part, request.limits
        if request.geometry.own_share:  # a rank with no lines runs no stage
            for key, stage in request.stages(self.bundle.manifest).items():
                self.stage_function(key, stage, limits)
        if (part, limits) not in self._asked:
            self._asked[part, limits] = _AskedScratch(self, self._build_with(part, limits), part)
        return self._asked[part, limits]

    def predicted_footprint(self, part: PartName, limits: Limits | None) -> Footprint:
        if (part, limits) not in self._predicted:
            build = self._build_with(part, limits)
            self._predicted[part, limits] = RecordedScratch.of(build, self.bundle.manifest, part)
        return self._predicted[part, limits]

    def _build_with(self, part: PartName, limits: Limits | None) -> Build:
        return next(build for build in self._builds if build.limits[part] == limits)

    def end_chunk(self) -> None:
        self._runtime.save_kernels()

    def release(self) -> None:
        super().release()
        self._runtime.release()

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
            for part in self.bundle.manifest.parts:
                if build.limits[part] == limits and key in build.engines[part]:
                    return build, self.bundle.path / build.engines[part][key].path
        raise LookupError(f"no build has an engine for stage {key} with {limits}")


class _AskedScratch(Footprint):
    """The scratch that the loaded engines themselves state for each size of call."""

    pooled_scratch = True

    def __init__(self, backend: TensorRT, build: Build, part: PartName) -> None:
        # The planner keeps this in a cycle, and the garbage collector would destroy the engines in any order.
        self._backend: TensorRT = weakref.proxy(backend)
        self._build = build
        self._limits = build.limits[part]
        self.prediction = backend.predicted_footprint(part, self._limits)
        self.takes_long_chunks = self.prediction.takes_long_chunks
        self._keys = {stage.graph: key for key, stage in backend.bundle.part(part).stages.items()}

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        function = self._backend.stage_function(self._keys[stage.graph], stage, self._limits)
        assert isinstance(function, EngineFunction)
        return function.scratch_bytes(sizes)

    def scratch_remedy(self, budget: int) -> str:
        return f"build for this budget with {self._build.command(self._backend.bundle, memory=budget, tiles=None)}"
