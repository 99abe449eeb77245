"""TensorRT and TensorRT-RTX: one driver, bound to torch's buffers. These APIs mostly fail by returning, not raising."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from halovae.bundle import Bundle
from halovae.engines import TENSORRT_MODULES, Build, Limits, build_command, read_builds
from halovae.errors import BackendError, InputError
from halovae.manifest import Stage, TensorSpec
from halovae.runtime.backends.base import Backend, Kernel, require
from halovae.runtime.geometry import Geometry
from halovae.runtime.instructions import ALIGNMENT
from halovae.traits import PartName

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


def _recording_logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                errors.append(" ".join(message.split()))
            elif severity == trt.ILogger.Severity.WARNING:
                log.warning("TensorRT: %s", message)

    return Logger()


class TensorRT(Backend):
    channels_last = True

    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        self.trt = require(TENSORRT_MODULES[name], name)
        gpu = self._identify(name, device)
        builds = read_builds(bundle, name)
        self._builds = [b for b in builds if b.version == self.trt.__version__ and b.gpu in (None, gpu)]
        if not builds:
            raise BackendError(f"{bundle.quoted} has no {name} engines; run {build_command(bundle, name)}")
        if not self._builds:
            other = builds[0]
            raise BackendError(
                f"the engines were built with {name} {other.version} for {other.gpu or 'any GPU'}, and this is "
                f"{self.trt.__version__} on {gpu}; run {build_command(bundle, name, other.max_size, other.gpus)}"
            )
        super().__init__(name, bundle, device)
        self._errors: list[str] = []
        self._logger = _recording_logger(self.trt, self._errors)
        self._runtime = self.trt.Runtime(self._logger)

    def _identify(self, name: str, device: torch.device) -> str:
        if device.type != "cuda":
            raise BackendError(f"{name} needs a CUDA device, and this is {device}; on a CPU use onnxruntime")
        return gpu_name(device)

    def stream_handle(self) -> int:
        assert self.stream is not None
        return self.stream.cuda_stream

    def check(self, result: Any, action: str) -> Any:
        """Raise, with what TensorRT logged, if a call returned None or False."""
        logged = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        if result is None or result is False:
            raise BackendError(f"{self.name} could not {action}: {logged}")
        return result

    def limits(self, part: PartName, geometry: Geometry) -> Limits:
        """Of the builds that cover the size, the one tuned for the nearest number of GPUs, then the tightest."""

        def covers(build: Build) -> bool:
            own = build.limits.get(part)
            return bool(own and geometry.full <= own.full and geometry.across <= own.across)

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
        engines: list[Any] = [self.kernel(key, stage, limits) for key, stage in stages.items()]
        return max(engine.scratch_bytes for engine in engines)

    def load(self, key: str, stage: Stage, limits: Limits | None) -> Kernel:
        build = next(b for b in self._builds if limits in b.limits.values() and key in b.engines)
        remedy = f"run {build_command(self.bundle, self.name, build.max_size, build.gpus)}"
        path = self.bundle.verified(build.engines[key].path, build.engines[key].sha256, remedy)
        try:
            engine = self.check(self._runtime.deserialize_cuda_engine(path.read_bytes()), f"load {path}")
            for name, spec in ports(stage).items():
                found = engine.get_tensor_dtype(name).name, engine.get_tensor_format(name).name
                expected = _DATA_TYPES[spec.dtype], tensor_format(self.trt, spec).name
                if found != expected:
                    raise BackendError(f"{name} of {path} must be {expected}, found {found}")
        except BackendError as error:
            raise BackendError(f"{error}; {remedy}") from error
        return _Engine(self, stage, engine)


class _Engine:
    def __init__(self, backend: TensorRT, stage: Stage, engine: Any) -> None:
        strategy = backend.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # In this order, attributes are destroyed as TensorRT requires: context, engine, runtime.
        self._context = backend.check(engine.create_execution_context(strategy), f"start {stage.title}")
        self._engine, self._backend = engine, backend
        self._title, self._names = stage.title, list(ports(stage))
        self._shapes: list[torch.Size] = []
        self.scratch_bytes: int = engine.device_memory_size_v2

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor) -> None:
        context, check = self._context, self._backend.check
        tensors = (*inputs, *outputs)
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            self._shapes = []
            for name, shape in zip(self._names[: len(inputs)], shapes, strict=False):
                check(context.set_input_shape(name, tuple(shape)), f"give {self._title} the shape {tuple(shape)}")
            for name, shape in zip(self._names[len(inputs) :], shapes[len(inputs) :], strict=True):
                check(tuple(context.get_tensor_shape(name)) == shape, f"make {tuple(shape)} in {self._title}")
            self._shapes = shapes
        assert len(scratch) >= self.scratch_bytes
        context.set_device_memory(scratch.data_ptr(), len(scratch))
        for name, tensor in zip(self._names, tensors, strict=True):
            assert tensor.data_ptr() % ALIGNMENT == 0
            if not context.set_tensor_address(name, tensor.data_ptr()):
                check(False, f"bind {name} of {self._title}")
        check(context.execute_async_v3(self._backend.stream_handle()), f"run {self._title}")
