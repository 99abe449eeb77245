"""Runs each stage as a session of ONNX Runtime. It computes in the executor's own buffers."""

import ctypes
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from halovae._util.overrides import switch_off_onnxruntime_telemetry
from halovae.bundle.dtypes import DTYPES
from halovae.bundle.engine_records import Limits
from halovae.bundle.manifest import Sizes, Stage
from halovae.errors import AllocationError, BackendError
from halovae.runtime.backends.base import Backend, StageFunction, require
from halovae.runtime.backends.onnxruntime import providers

_ONNX_TYPES = {getattr(torch, name): dtype.onnx for name, dtype in DTYPES.items()}  # by torch.dtype


class OnnxRuntime(Backend):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._ort = _import_onnxruntime(self.device)
        self._cuda: providers.CudaProvider | None = None
        if self.device.type == "cuda":
            self._cuda = providers.started_provider(self._ort, self.device)
            self.stream = self._cuda.stream
            self.footprint = providers.RegionFootprint()
        elif "bfloat16" in self.bundle.manifest.dtypes.values():
            raise BackendError("onnxruntime has no bfloat16 kernels for the CPU; export in float32, or use torch")

    @classmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        ort = _import_onnxruntime(device)
        if device.type not in ("cpu", "cuda"):
            raise BackendError(f"onnxruntime runs on cpu and cuda, not on {device}; use the torch backend")
        if device.type == "cuda":
            providers.started_provider(ort, device)

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        with _halovae_errors(f"onnxruntime cannot load {stage.title}"):
            session = self._open_session(str(self.bundle.graph(stage)))
        _trim_heap()
        binding = session.io_binding()
        options = self._ort.RunOptions()
        cuda, footprint = self._cuda, self.footprint
        if cuda is not None:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        input_ports, output_ports = list(stage.input_ports), list(stage.output_ports)
        device_type, device_index = self.device.type, self.device.index or 0

        def bind(bind_port: Callable[..., None], ports: Sequence[str], tensors: Sequence[Tensor]) -> None:
            for port, tensor in zip(ports, tensors, strict=True):
                bind_port(port, device_type, device_index, _ONNX_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            bind(binding.bind_input, input_ports, inputs)
            bind(binding.bind_output, output_ports, outputs)
            with _halovae_errors(f"onnxruntime failed in {stage.title}"):
                if cuda is not None:
                    cuda.reserve(footprint.scratch_bytes(stage, sizes))
                session.run_with_iobinding(binding, options)

        return run

    def _open_session(self, path: str) -> Any:
        if self._cuda is None:
            if not self._loaded:
                providers.renew_cpu_arena(self._ort)
            return providers.open_cpu_session(self._ort, path)
        torch.cuda.empty_cache()  # the weights may need the memory of torch's idle blocks
        return self._cuda.open_session(path)

    def held_scratch_bytes(self) -> int:
        return 0 if self._cuda is None else self._cuda.region_bytes

    def trim_scratch(self, most_bytes: int) -> None:
        if self._cuda is not None and self._cuda.region_bytes > most_bytes:
            self._cuda.free_region()

    def release(self) -> None:
        if not self._loaded:
            return
        super().release()
        if self._cuda is None:
            providers.renew_cpu_arena(self._ort)
        else:
            self._cuda.free_region()
        _trim_heap()


def _import_onnxruntime(device: torch.device) -> ModuleType:
    is_off = switch_off_onnxruntime_telemetry()
    ort = require("onnxruntime", extra="onnxruntime-gpu" if device.type == "cuda" else "onnxruntime")
    if is_off:  # the host may have imported it earlier
        ort.disable_telemetry_events()
    return ort


@contextmanager
def _halovae_errors(what_failed: str) -> Iterator[None]:
    """Turns an error of ONNX Runtime into one of halovae's."""
    try:
        yield
    except Exception as error:  # its exception types share no base
        reason = " ".join(str(error).split())
        if "allocate" in reason or "bad_alloc" in reason:
            raise AllocationError(f"{what_failed} for want of memory; state a lower `memory`") from error
        raise BackendError(f"{what_failed}: {reason}") from error


def _trim_heap() -> None:
    """Gives freed memory back to the system. A new session copies its weights several times, and glibc keeps that."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)
