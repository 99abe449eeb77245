"""Runs one engine on torch's buffers. TensorRT gets bare addresses, so their checks are ours to make."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from halovae.bundle.manifest import Sizes, Stage
from halovae.runtime.backends.tensorrt.runtime import Runtime
from halovae.runtime.planning.instructions import ALIGNMENT

Shapes = tuple[tuple[int, ...], ...]  # of all of a stage's ports, in their order


class EngineFunction:
    """The StageFunction of one engine. It has no scratch of its own, so that all engines can share one."""

    def __init__(self, runtime: Runtime, stage: Stage, engine: Any, stream_handle: int) -> None:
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
