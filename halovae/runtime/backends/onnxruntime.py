"""ONNX Runtime, on the CPU or through CUDA, computing in the executor's own buffers."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.bundle.sizes import Sizes
from halovae.errors import BackendError, MemoryLimitError
from halovae.runtime.backends.base import Backend, StageFunction, require

_ELEMENT_TYPES = {torch.float32: 1, torch.float16: 10, torch.bfloat16: 16}  # ONNX's TensorProto.DataType
_CUDA = "CUDAExecutionProvider"


class OnnxRuntime(Backend):
    def __init__(self, name: str, bundle: Bundle, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._ort = require("onnxruntime", "onnxruntime-gpu" if self._cuda else "onnxruntime")
        if device.type not in ("cpu", "cuda"):
            raise BackendError(f"onnxruntime runs on cpu and cuda, not on {device}; use the torch backend")
        if self._cuda and _CUDA not in self._ort.get_available_providers():
            raise BackendError("this onnxruntime has no CUDA support; uninstall it, then install onnxruntime-gpu")
        if not self._cuda and bundle.manifest.dtype == "bfloat16":
            raise BackendError("onnxruntime has no bfloat16 kernels for the CPU; export in float32, or use torch")
        super().__init__(name, bundle, device)

    def _renew_arena(self) -> None:
        """Register one arena for all sessions, which would otherwise each keep their own peak.

        It replaces the one before, which is freed with the last session that uses it.
        """
        ort, index = self._ort, self.device.index or 0
        kind = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        if self._cuda:
            memory = ort.OrtMemoryInfo("Cuda", kind, index, ort.OrtMemType.DEFAULT)
            ort.create_and_register_allocator_v2(_CUDA, memory, {}, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
        else:  # one large region, in which freed blocks can merge; pages that are never touched cost nothing
            memory = ort.OrtMemoryInfo("Cpu", kind, 0, ort.OrtMemType.DEFAULT)
            ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"initial_chunk_size_bytes": 2**31 - 2**20}))

    def _session(self, stage: Stage) -> Any:
        options = self._ort.SessionOptions()
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would keep a pattern for every size that a service ever sees
        options.intra_op_num_threads = 1 if self._cuda else torch.get_num_threads()
        options.add_session_config_entry("session.use_env_allocators", "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")  # the next stage has other threads
        provider, settings = "CPUExecutionProvider", {}
        if self.stream is not None:
            provider = _CUDA
            settings = {
                "device_id": str(self.device.index),
                "user_compute_stream": str(self.stream.cuda_stream),
                "cudnn_conv_algo_search": "HEURISTIC",
                "use_tf32": "0",
            }
        path = str(self.bundle.graph(stage))
        try:
            session = self._ort.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
        except Exception as error:  # its exception types share no base
            raise _explained(f"onnxruntime cannot load {stage.title}", error) from error
        if session.get_providers()[0] != provider:
            raise BackendError(f"onnxruntime could not start its {provider}; check its CUDA and cuDNN versions")
        return session

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        if not self._loaded:
            self._renew_arena()
        session = self._session(stage)
        _trim_heap()
        binding, options = session.io_binding(), self._ort.RunOptions()
        if self._cuda:
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        place = (self.device.type, self.device.index or 0)

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            for bind, prefix, tensors in ((binding.bind_input, "in", inputs), (binding.bind_output, "out", outputs)):
                for index, tensor in enumerate(tensors):
                    bind(f"{prefix}{index}", *place, _ELEMENT_TYPES[tensor.dtype], tensor.shape, tensor.data_ptr())
            try:
                session.run_with_iobinding(binding, options)
            except Exception as error:
                raise _explained(f"onnxruntime failed in {stage.title}", error) from error

        return run

    def release(self) -> None:
        if self._loaded:
            super().release()
            self._renew_arena()
            _trim_heap()


def _trim_heap() -> None:
    """Making a session copies its weights several times, and glibc would keep the freed copies."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def _explained(what: str, error: Exception) -> Exception:
    reason = " ".join(str(error).split())
    if "allocate" in reason or "bad_alloc" in reason:
        return MemoryLimitError(f"{what} for want of memory; state a lower `memory`")
    return BackendError(f"{what}: {reason}")
