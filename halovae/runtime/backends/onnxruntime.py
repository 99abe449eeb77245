"""The onnxruntime backend, on the CPU or through CUDA. It computes in the executor's own buffers."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.dtypes import DTYPES
from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.bundle.sizes import Sizes
from halovae.errors import BackendError, MemoryLimitError
from halovae.runtime.backends.base import Backend, StageFunction, require

_ONNX_TYPES = {getattr(torch, name): dtype.onnx for name, dtype in DTYPES.items()}  # by torch.dtype
_CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_ERRORS_ONLY = 3
_EXTEND_AS_REQUESTED = 1  # by default an arena grows by powers of two
_CPU_ARENA_BYTES = 2**31 - 2**20


class OnnxRuntime(Backend):
    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        super().__init__(name, bundle, device)
        self._ort = _import_onnxruntime(device)
        self._on_cuda = device.type == "cuda"
        self._device_index = 0 if device.index is None else device.index
        if not self._on_cuda and bundle.manifest.dtype == "bfloat16":
            raise BackendError("onnxruntime has no bfloat16 kernels for the CPU; export in float32, or use torch")

    @classmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        ort = _import_onnxruntime(device)
        if device.type not in ("cpu", "cuda"):
            raise BackendError(f"onnxruntime runs on cpu and cuda, not on {device}; use the torch backend")
        if device.type == "cuda" and _CUDA_PROVIDER not in ort.get_available_providers():
            raise BackendError("this onnxruntime has no CUDA support; uninstall it, then install onnxruntime-gpu")

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        if not self._loaded:
            self._renew_arena()
        session = self._open_session(stage)
        _trim_heap()
        binding = session.io_binding()
        options = self._ort.RunOptions()
        if self._on_cuda:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        input_ports, output_ports = list(stage.input_ports), list(stage.output_ports)
        device_type, device_index = self.device.type, self._device_index

        def bind(bind_port: Callable[..., None], ports: Sequence[str], tensors: Sequence[Tensor]) -> None:
            for port, tensor in zip(ports, tensors, strict=True):
                bind_port(port, device_type, device_index, _ONNX_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            bind(binding.bind_input, input_ports, inputs)
            bind(binding.bind_output, output_ports, outputs)
            try:
                session.run_with_iobinding(binding, options)
            except Exception as error:  # its exception types share no base
                raise _as_halovae_error(f"onnxruntime failed in {stage.title}", error) from error

        return run

    def release(self) -> None:
        if self._loaded:
            super().release()
            self._renew_arena()
            _trim_heap()

    def _renew_arena(self) -> None:
        """Registers one arena for all sessions. Otherwise each session would keep its own peak of memory.

        The new arena replaces the one before, which is freed with the last session that uses it.
        """
        ort = self._ort
        arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        if self._on_cuda:
            memory = ort.OrtMemoryInfo("Cuda", arena, self._device_index, ort.OrtMemType.DEFAULT)
            config = ort.OrtArenaCfg({"arena_extend_strategy": _EXTEND_AS_REQUESTED})
            ort.create_and_register_allocator_v2(_CUDA_PROVIDER, memory, {}, config)
        else:
            # In one large region freed blocks can merge, and pages that are never touched cost nothing.
            memory = ort.OrtMemoryInfo("Cpu", arena, 0, ort.OrtMemType.DEFAULT)
            config = ort.OrtArenaCfg({"initial_chunk_size_bytes": _CPU_ARENA_BYTES})
            ort.create_and_register_allocator(memory, config)

    def _open_session(self, stage: Stage) -> Any:
        provider, settings = self._provider()
        options = self._session_options()
        path = str(self.bundle.graph(stage))
        try:
            session = self._ort.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
        except Exception as error:  # its exception types share no base
            raise _as_halovae_error(f"onnxruntime cannot load {stage.title}", error) from error
        if session.get_providers()[0] != provider:
            raise BackendError(f"onnxruntime could not start its {provider}; check its CUDA and cuDNN versions")
        return session

    def _session_options(self) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = _LOG_ERRORS_ONLY
        options.enable_mem_pattern = False  # it would keep a pattern for every size that a service ever sees
        options.intra_op_num_threads = 1 if self._on_cuda else torch.get_num_threads()
        options.add_session_config_entry("session.use_env_allocators", "1")  # the arena that all sessions share
        # Each session has threads of its own. If they kept spinning after a run, they would slow the next stage's.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def _provider(self) -> tuple[str, dict[str, str]]:
        """Returns the name of the device's execution provider, and its settings."""
        if self.stream is None:
            return _CPU_PROVIDER, {}
        return _CUDA_PROVIDER, {
            "device_id": str(self.device.index),
            "user_compute_stream": str(self.stream.cuda_stream),
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_tf32": "0",
        }


def _import_onnxruntime(device: torch.device) -> ModuleType:
    return require("onnxruntime", extra="onnxruntime-gpu" if device.type == "cuda" else "onnxruntime")


def _trim_heap() -> None:
    """Gives freed memory back to the system. A new session copies its weights several times, and glibc keeps that."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):  # only glibc has it
        libc.malloc_trim(0)


def _as_halovae_error(what_failed: str, error: Exception) -> Exception:
    reason = " ".join(str(error).split())
    if "allocate" in reason or "bad_alloc" in reason:
        return MemoryLimitError(f"{what_failed} for want of memory; state a lower `memory`")
    return BackendError(f"{what_failed}: {reason}")
