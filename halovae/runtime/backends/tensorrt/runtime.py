"""Loads and runs engines, behind calls that raise when they fail. TensorRT's own mostly return None or False."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from halovae._util.files import system_reason, write_atomically
from halovae.bundle.dtypes import DTYPES
from halovae.bundle.manifest import Sizes, Stage
from halovae.errors import BackendError, HalovaeError
from halovae.runtime.backends.names import TENSORRT, TENSORRT_RTX, TRITON
from halovae.runtime.backends.tensorrt.library import call_with_errors, logger_for, tensor_format
from halovae.runtime.planning.instructions import ALIGNMENT

log = logging.getLogger("halovae")

# What each flag of EngineInvalidityDiagnostics means to the user. A build's record has already matched this GPU, so
# building again cures only a fault of the file.
_DIAGNOSES = {
    "VERSION_MISMATCH": "it is for another version; delete it and run {rebuild}",
    "MALFORMED_ENGINE": "it is malformed; delete it and run {rebuild}",
    "UNSUPPORTED_CC": f"this GPU is not one that it supports; use the {TENSORRT} or {TRITON} backend",
    "OLD_CUDA_DRIVER": "the NVIDIA driver is too old; upgrade it",
    "OLD_CUDA_RUNTIME": "the CUDA runtime is too old; upgrade it",
    "INSUFFICIENT_GPU_MEMORY": "the GPU has too little memory for it",
    "CUDA_ERROR": "CUDA does not start; check the NVIDIA driver",
}

Shapes = tuple[tuple[int, ...], ...]  # of all of a stage's ports, in their order


class Owned:
    """An object of TensorRT's, and the objects that must outlive it, each before its own owner."""

    def __init__(self, handle: Any, owners: list[Any]) -> None:
        # Attributes are destroyed in the order in which they are set, and a list's items from the last to the first.
        self.handle = handle
        self._owners = owners[::-1]


class EngineRuntime:
    """Loads engines and starts their contexts.

    Contexts refer to this and not to the backend, which refers to them. With such a cycle, the garbage collector could
    destroy the runtime before its engines.
    """

    def __init__(self, name: str, trt: Any) -> None:
        self.trt = trt
        self._name = name
        self._runtime = trt.Runtime(logger_for(trt))

    def load_engine(self, path: Path, stage: Stage) -> Any:
        """Returns the engine in a file, once its ports are known to have the types and layouts that `stage` needs."""
        engine = self.call(f"load {path}", self._runtime.deserialize_cuda_engine, path.read_bytes())
        for port, spec in stage.ports.items():
            found = (engine.get_tensor_dtype(port).name, engine.get_tensor_format(port).name)
            expected = (DTYPES[spec.dtype].tensorrt, tensor_format(self.trt, spec).name)
            if found != expected:
                raise BackendError(f"{port} of {path} must be {expected}, found {found}")
        return engine

    def create_context(self, engine: Any, title: str) -> Owned:
        """Returns a context that has no scratch of its own."""
        strategy = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return Owned(self.call(f"start {title}", engine.create_execution_context, strategy), owners=[engine, self])

    def check_engines(self, paths: Sequence[Path], rebuild_command: str) -> None:
        """Raises BackendError if a build's engines cannot run here. Regular TensorRT cannot tell until they load."""

    def note_new_shapes(self) -> None:
        """Is told that an engine has run on shapes that it had not run on."""

    def save_kernels(self) -> None:
        """Keeps what has been compiled since the last call. Regular TensorRT's engines compile nothing."""

    def release(self) -> None:
        """Lets go of all that keeps an engine alive."""

    def call(self, action: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method that fails by returning None or False. `action` says what it does, for the message."""
        result, errors = call_with_errors(method, *args)
        if result is None or result is False:
            raise self._failure(action, errors)
        return result

    def call_checking_log(self, action: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method whose failure shows only as an error in the log."""
        result, errors = call_with_errors(method, *args)
        if errors:
            raise self._failure(action, errors)
        return result

    def _failure(self, action: str, errors: list[str]) -> BackendError:
        reason = "; ".join(errors) if errors else "it gave no reason"
        return BackendError(f"{self._name} could not {action}: {reason}")


class RtxRuntime(EngineRuntime):
    """TensorRT-RTX's runtime. Its engines hold no kernels: it compiles them on the GPU that runs them."""

    def __init__(self, trt: Any, cache_path: Path) -> None:
        """`cache_path` is the file that keeps the compiled kernels from one process to the next."""
        # All engines share one cache. It is set first, so that its own engine is destroyed before the runtime.
        self._cache: Owned | None = None
        super().__init__(TENSORRT_RTX, trt)
        self._cache_path = cache_path
        self._saved = b""  # it also serves after `release`, in case the file could not be written
        self._has_new_kernels = False
        self._has_warned = False

    def check_engines(self, paths: Sequence[Path], rebuild_command: str) -> None:
        validities = [self._validity(path, rebuild_command) for path in paths]
        if self.trt.EngineValidity.SUBOPTIMAL in validities:
            log.warning("%s expects these engines to be slow on this GPU; run %s", TENSORRT_RTX, rebuild_command)

    def _validity(self, path: Path, rebuild_command: str) -> Any:
        with path.open("rb") as file:
            header = file.read(self._runtime.engine_header_size)
        (validity, flags), errors = call_with_errors(self._runtime.get_engine_validity, header)
        if validity != self.trt.EngineValidity.INVALID:
            return validity
        reasons = []
        for name, diagnosis in _DIAGNOSES.items():
            if flags & int(getattr(self.trt.EngineInvalidityDiagnostics, name)):
                reasons.append(diagnosis.format(rebuild=rebuild_command))
        if not reasons:
            raise self._failure(f"accept {path}", errors)
        raise BackendError(f"{TENSORRT_RTX} refuses {path}: {'; and '.join(reasons)}")

    def create_context(self, engine: Any, title: str) -> Owned:
        action = f"start {title}"
        config = self.call(action, engine.create_runtime_config)
        config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # By default, slower kernels run until the right ones are ready, so that speed and rounding change in mid-clip.
        config.dynamic_shapes_kernel_specialization_strategy = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        if self._cache is None:
            self._cache = Owned(self.call(action, config.create_runtime_cache), owners=[config, engine])
            self._fill(self._cache)
        self.call(action, config.set_runtime_cache, self._cache.handle)
        handle = self.call(action, engine.create_execution_context, config)
        return Owned(handle, owners=[config, self._cache, engine, self])

    def _fill(self, cache: Owned) -> None:
        """Fills the cache with the saved kernels. Without them a run only starts later, so nothing here is an error."""
        if not self._saved:
            try:
                self._saved = self._cache_path.read_bytes()
            except OSError as error:
                log.info("%s compiles its kernels now (%s: %s)", TENSORRT_RTX, self._cache_path, system_reason(error))
                return
        if not cache.handle.deserialize(self._saved):
            log.info("%s compiles its kernels again: %s is damaged or outdated", TENSORRT_RTX, self._cache_path)

    def note_new_shapes(self) -> None:
        self._has_new_kernels = True

    def save_kernels(self) -> None:
        if self._cache is None or not self._has_new_kernels:
            return
        self._has_new_kernels = False
        try:
            content = bytes(self.call("save its kernels", self._cache.handle.serialize))
            if content != self._saved:
                self._saved = content
                write_atomically(self._cache_path, content)
        except HalovaeError as error:
            if not self._has_warned:
                log.warning("%s; the next process will compile the kernels again", error)
            self._has_warned = True

    def release(self) -> None:
        self.save_kernels()
        self._cache = None


class EngineFunction:
    """The StageFunction of one engine. It has no scratch of its own, so that all engines can share one.

    TensorRT gets the bare addresses of torch's buffers, so their checks are ours to make.
    """

    def __init__(self, runtime: EngineRuntime, stage: Stage, engine: Any, stream_handle: int) -> None:
        self._context = runtime.create_context(engine, stage.title)
        self._runtime = runtime
        self._title = stage.title
        self._specs = stage.ports
        self._input_ports = set(stage.input_ports)
        self._stream_handle = stream_handle
        self._most_scratch: int = engine.device_memory_size_v2
        self._shapes: Shapes = ()  # as the context has them
        self._scratch_bytes = 0  # for those shapes
        self._shapes_run: set[Shapes] = set()

    def scratch_bytes(self, sizes: Sizes) -> int:
        """Asks the engine what a call of these sizes needs."""
        self._set_shapes(tuple(spec.resolve(sizes) for spec in self._specs.values()))
        return self._scratch_bytes

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        tensors = (*inputs, *outputs)
        self._set_shapes(tuple(tensor.shape for tensor in tensors))
        if self._scratch_bytes:
            self._set_scratch(scratch)
        self._set_addresses(tensors)
        self._runtime.call(f"run {self._title}", self._context.handle.execute_async_v3, self._stream_handle)
        if self._shapes not in self._shapes_run:
            self._shapes_run.add(self._shapes)
            self._runtime.note_new_shapes()

    def _set_shapes(self, shapes: Shapes) -> None:
        """Gives the engine its inputs' shapes, checks its outputs' shapes, and has it lay out its scratch anew."""
        if shapes == self._shapes:
            return
        self._shapes = ()  # if setting them fails halfway, the next call must set them all again
        call, context = self._runtime.call, self._context.handle
        for port, shape in zip(self._specs, map(tuple, shapes), strict=True):
            if port in self._input_ports:
                call(f"give {self._title} the shape {shape}", context.set_input_shape, port, shape)
            else:
                call(f"make {shape} in {self._title}", self._has_shape, port, shape)
        if self._most_scratch:
            action = f"size the scratch of {self._title}"
            needed = self._runtime.call_checking_log(action, context.update_device_memory_size_for_shapes)
            # An engine that ever needs scratch refuses to run without any, and 0 may be a failure that was not logged.
            self._scratch_bytes = needed if needed > 0 else self._most_scratch
        self._shapes = shapes

    def _has_shape(self, port: str, shape: tuple[int, ...]) -> bool:
        return bool(self._context.handle.get_tensor_shape(port) == shape)

    def _set_scratch(self, scratch: Tensor) -> None:
        nbytes = len(scratch)
        if nbytes < self._scratch_bytes:
            raise RuntimeError(f"{self._title} needs {self._scratch_bytes} bytes of scratch, and was given {nbytes}")
        action = f"give {self._title} its scratch"
        self._runtime.call_checking_log(action, self._context.handle.set_device_memory, scratch.data_ptr(), nbytes)

    def _set_addresses(self, tensors: Sequence[Tensor]) -> None:
        call, set_address = self._runtime.call, self._context.handle.set_tensor_address
        action = f"bind a tensor of {self._title}"
        for port, tensor in zip(self._specs, tensors, strict=True):
            address = tensor.data_ptr()
            if address % ALIGNMENT != 0:  # TensorRT requires this, but may not check it
                raise RuntimeError(
                    f"{port} of {self._title} must start at a multiple of {ALIGNMENT} bytes, found {address:#x}"
                )
            call(action, set_address, port, address)
