"""TensorRT and TensorRT-RTX: one driver, bound to torch's buffers. These APIs mostly fail by returning, not raising."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.engine_records import Build, Limits, build_command, read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.sizes import Sizes
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, BundleError, InputError
from halovae.runtime.backends.base import Backend, StageFunction, require
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import ALIGNMENT

log = logging.getLogger("halovae")

_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BF16"}


def tensor_format(trt: Any, spec: TensorSpec) -> Any:
    return trt.TensorFormat.HWC8 if spec.channels_last else trt.TensorFormat.LINEAR


def ports(stage: Stage) -> dict[str, TensorSpec]:
    sides = (("in", stage.inputs), ("out", stage.outputs))
    return {f"{prefix}{index}": spec for prefix, specs in sides for index, spec in enumerate(specs)}


def gpu_name(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"{torch.cuda.get_device_name(device)} (sm{major}{minor})"


@cache
def logger_for(trt: Any) -> Any:
    """The one logger of builders and runtimes: TensorRT keeps the first that it is given, and ignores any other."""

    class Logger(trt.ILogger):
        errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(" ".join(message.split()))
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()


class _Runtime:
    """What engines need of the backend. Held apart, so that no cycle leaves the order of destruction to chance."""

    def __init__(self, name: str, trt: Any) -> None:
        self.name, self.trt, self.errors = name, trt, logger_for(trt).errors
        self.deserialize = trt.Runtime(logger_for(trt)).deserialize_cuda_engine  # keeps the runtime alive

    def call(self, action: str, method: Callable[..., Any], *args: Any, void: bool = False) -> Any:
        """Raise, with what TensorRT logged, on None or False. A `void` method fails only by logging."""
        self.errors.clear()
        result = method(*args)
        if self.errors if void else (result is None or result is False):
            raise BackendError(f"{self.name} could not {action}: {'; '.join(self.errors) or 'it gave no reason'}")
        return result


class TensorRT(Backend):
    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        self.trt = require(TENSORRT_MODULES[name], name)
        self._builds = _usable_builds(bundle, name, self.trt.__version__, self._identify(name, device))
        super().__init__(name, bundle, device)
        self._runtime = _Runtime(name, self.trt)

    def _identify(self, name: str, device: torch.device) -> str:
        if device.type != "cuda":
            raise BackendError(f"{name} needs a CUDA device, and this is {device}; on a CPU use onnxruntime")
        return gpu_name(device)

    def channels_last(self, spec: TensorSpec) -> bool:
        return spec.channels_last

    def stream_handle(self) -> int:
        assert self.stream is not None
        return self.stream.cuda_stream

    def limits(self, part: PartName, geometry: Geometry) -> Limits:
        """Of the builds that cover the size, the one tuned for the nearest number of GPUs, then the tightest."""

        def covers(build: Build) -> bool:
            own = build.limits.get(part)
            return bool(
                own and geometry.full <= own.full and geometry.across <= own.across and geometry.batch <= own.batch
            )

        def distance(build: Build) -> tuple[int, int]:
            return abs(build.gpus - geometry.ranks), build.limits[part].full * build.limits[part].across

        if not (covering := list(filter(covers, self._builds))):
            manifest = self.bundle.manifest
            rows, columns = (n * manifest.traits.stride for n in manifest.oriented(geometry.full, geometry.across))
            built = ", ".join(f"{b.max_size[0]}x{b.max_size[1]} ({b.strategy})" for b in self._builds)
            raise InputError(
                f"{rows}x{columns} is beyond the engines, which were built for {built}; "
                f"run {build_command(self.bundle, self.name, (rows, columns), geometry.ranks)}"
            )
        return min(covering, key=distance).limits[part]

    def scratch(self, stages: Mapping[str, Stage], limits: Limits | None) -> int:
        engines: list[Any] = [self.stage_function(key, stage, limits) for key, stage in stages.items()]
        return max(engine.scratch_bytes for engine in engines)

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        build, record = next(
            (build, engines[key])
            for build in self._builds
            for part, engines in build.engines.items()
            if build.limits[part] == limits and key in engines
        )
        path = self.bundle.path / record.path
        try:
            engine = self._runtime.call(f"load {path}", self._runtime.deserialize, path.read_bytes())
            for name, spec in ports(stage).items():
                found = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name).name
                expected = _DATA_TYPES[spec.dtype], tensor_format(self.trt, spec).name
                if found != expected:
                    raise BackendError(f"{name} of {path} must be {expected}, found {found}")
        except OSError as error:
            raise BackendError(f"cannot read {path}: {error.strerror}; run {build.command(self.bundle)}") from error
        except BackendError as error:  # the file matches its hash, so a build would keep it
            raise BackendError(f"{error}; delete {path.parent} and run {build.command(self.bundle)}") from error
        return _Engine(self._runtime, stage, engine, self.stream_handle())


def _usable_builds(bundle: Bundle, name: str, version: str, gpu: str) -> list[Build]:
    """Engines are checked here and not on first use, while there is still time to choose another backend."""
    try:
        builds = read_builds(bundle, name)
    except BundleError as error:
        raise BackendError(str(error)) from error
    if not builds:
        raise BackendError(f"{bundle.quoted} has no {name} engines; run {build_command(bundle, name)}")
    usable, damage = [], []
    for build in builds:
        if build.version == version and build.gpu in (None, gpu):
            try:
                for engines in build.engines.values():
                    for engine in engines.values():
                        bundle.verified(engine.path, engine.sha256, f"run {build.command(bundle)}")
                usable.append(build)
            except BundleError as error:
                damage.append(str(error))
    if not usable:
        other = builds[0]
        foreign = (
            f"the engines were built with {name} {other.version} for {other.gpu or 'any GPU'}, "
            f"and this is {version} on {gpu}; run {other.command(bundle)}"
        )
        raise BackendError(damage[0] if damage else foreign)
    for reason in damage:
        log.warning("passing over a build: %s", reason)
    return usable


class _Engine:
    def __init__(self, runtime: _Runtime, stage: Stage, engine: Any, stream: int) -> None:
        strategy = runtime.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # In this order, attributes are destroyed as TensorRT requires: context, engine, runtime.
        self._context = runtime.call(f"start {stage.title}", engine.create_execution_context, strategy)
        self._engine, self._runtime = engine, runtime
        self._title, self._names, self._stream = stage.title, list(ports(stage)), stream
        self._shapes: list[torch.Size] = []
        self.scratch_bytes: int = engine.device_memory_size_v2

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        context, call, title = self._context, self._runtime.call, self._title
        tensors = (*inputs, *outputs)
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            self._shapes = []
            named = list(zip(self._names, map(tuple, shapes), strict=True))
            for name, shape in named[: len(inputs)]:
                call(f"give {title} the shape {shape}", context.set_input_shape, name, shape)
            for name, shape in named[len(inputs) :]:
                call(f"make {shape} in {title}", self._has_shape, name, shape)
            self._shapes = shapes
        if self.scratch_bytes:
            assert len(scratch) >= self.scratch_bytes
            call(f"give {title} its scratch", context.set_device_memory, scratch.data_ptr(), len(scratch), void=True)
        binding = f"bind a tensor of {title}"
        for name, tensor in zip(self._names, tensors, strict=True):
            assert tensor.data_ptr() % ALIGNMENT == 0
            call(binding, context.set_tensor_address, name, tensor.data_ptr())
        call(f"run {title}", context.execute_async_v3, self._stream)

    def _has_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        return bool(self._context.get_tensor_shape(name) == shape)
