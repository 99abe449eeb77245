"""Runs one engine on torch's buffers. TensorRT gets bare addresses, so their checks are ours to make."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.dtypes import DTYPES
from halovae.bundle.manifest import Stage
from halovae.bundle.sizes import Sizes
from halovae.errors import BackendError
from halovae.runtime.backends.tensorrt.library import logger_for, tensor_format
from halovae.runtime.planning.instructions import ALIGNMENT


class Runtime:
    """TensorRT's runtime, and calls into TensorRT that raise when they fail. Its own mostly return None or False.

    Engines refer to this and not to the backend, which refers to them. With such a cycle, the garbage collector could
    destroy the runtime before its engines.
    """

    def __init__(self, name: str, trt: Any) -> None:
        logger = logger_for(trt)
        self.trt = trt
        self._name = name
        self._logged_errors: list[str] = logger.errors
        self._runtime = trt.Runtime(logger)

    def load_engine(self, path: Path, stage: Stage) -> Any:
        """Returns the engine in a file, once its ports are known to have the types and layouts that `stage` needs."""
        engine = self.call(f"load {path}", self._runtime.deserialize_cuda_engine, path.read_bytes())
        for port, spec in stage.ports.items():
            found = (engine.get_tensor_dtype(port).name, engine.get_tensor_format(port).name)
            expected = (DTYPES[spec.dtype].tensorrt, tensor_format(self.trt, spec).name)
            if found != expected:
                raise BackendError(f"{port} of {path} must be {expected}, found {found}")
        return engine

    def call(self, action: str, method: Callable[..., Any], *args: Any) -> Any:
        """Calls a method that fails by returning None or False. `action` says what it does, for the message."""
        self._logged_errors.clear()
        result = method(*args)
        if result is None or result is False:
            raise self._failure(action)
        return result

    def call_void(self, action: str, method: Callable[..., None], *args: Any) -> None:
        """Calls a method that returns nothing, and so fails only by logging an error."""
        self._logged_errors.clear()
        method(*args)
        if self._logged_errors:
            raise self._failure(action)

    def _failure(self, action: str) -> BackendError:
        reason = "; ".join(self._logged_errors) if self._logged_errors else "it gave no reason"
        return BackendError(f"{self._name} could not {action}: {reason}")


class EngineFunction:
    """The StageFunction of one engine. It has no scratch of its own, so that all engines can share one."""

    def __init__(self, runtime: Runtime, stage: Stage, engine: Any, stream_handle: int) -> None:
        strategy = runtime.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        # Attributes are destroyed in the order in which they are set, and TensorRT requires this order.
        self._context = runtime.call(f"start {stage.title}", engine.create_execution_context, strategy)
        self._engine = engine
        self._runtime = runtime

        self._title = stage.title
        self._ports = list(stage.ports)
        self._input_ports = list(stage.input_ports)
        self._output_ports = list(stage.output_ports)
        self._stream_handle = stream_handle
        self._current_shapes: list[torch.Size] = []  # of all ports, as the context has them
        self.scratch_bytes: int = engine.device_memory_size_v2

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        tensors = (*inputs, *outputs)
        shapes = [tensor.shape for tensor in tensors]
        if shapes != self._current_shapes:
            self._current_shapes = []  # if setting them fails halfway, the next call must set them all again
            self._set_shapes(inputs, outputs)
            self._current_shapes = shapes
        if self.scratch_bytes:
            self._set_scratch(scratch)
        self._set_addresses(tensors)
        self._runtime.call(f"run {self._title}", self._context.execute_async_v3, self._stream_handle)

    def _set_shapes(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Gives the engine its inputs' shapes, and checks that it will then write outputs of the buffers' shapes."""
        for port, tensor in zip(self._input_ports, inputs, strict=True):
            shape = tuple(tensor.shape)
            self._runtime.call(f"give {self._title} the shape {shape}", self._context.set_input_shape, port, shape)
        for port, tensor in zip(self._output_ports, outputs, strict=True):
            shape = tuple(tensor.shape)
            self._runtime.call(f"make {shape} in {self._title}", self._has_shape, port, shape)

    def _has_shape(self, port: str, shape: tuple[int, ...]) -> bool:
        return bool(self._context.get_tensor_shape(port) == shape)

    def _set_scratch(self, scratch: Tensor) -> None:
        nbytes = len(scratch)
        if nbytes < self.scratch_bytes:
            raise RuntimeError(f"{self._title} needs {self.scratch_bytes} bytes of scratch, and was given {nbytes}")
        action = f"give {self._title} its scratch"
        self._runtime.call_void(action, self._context.set_device_memory, scratch.data_ptr(), nbytes)

    def _set_addresses(self, tensors: Sequence[Tensor]) -> None:
        call, set_address = self._runtime.call, self._context.set_tensor_address
        action = f"bind a tensor of {self._title}"
        for port, tensor in zip(self._ports, tensors, strict=True):
            address = tensor.data_ptr()
            if address % ALIGNMENT != 0:  # TensorRT requires this, but may not check it
                raise RuntimeError(
                    f"{port} of {self._title} must start at a multiple of {ALIGNMENT} bytes, found {address:#x}"
                )
            call(action, set_address, port, address)
