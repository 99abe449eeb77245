"""Opens sessions on ONNX Runtime's providers for the CPU and for CUDA, and keeps their memory within the plan.

`ort` is the module `onnxruntime`, which may be absent.
"""

import ctypes
import io
import os
import sys
import threading
import weakref
from contextlib import redirect_stdout
from functools import cache
from typing import Any

import numpy as np
import torch

from halovae.bundle.manifest import Sizes, Stage
from halovae.errors import BackendError
from halovae.runtime.planning.footprint import Footprint

_LOG_ERRORS_ONLY = 3


def _session_options(ort: Any, threads: int) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_ERRORS_ONLY
    options.enable_mem_pattern = False  # it would keep a pattern for every size that a service ever sees
    options.intra_op_num_threads = threads
    # All sessions share the arena that is registered. Otherwise each would keep its own peak of memory.
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Each session has threads of its own. If they kept spinning after a run, they would slow the next stage's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


# The CPU

_CPU_ARENA_BYTES = 2**31 - 2**20

_cpu_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def renew_cpu_arena(ort: Any) -> None:
    """Registers a new arena for the sessions to come. The one before is freed with the last session that uses it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    # In one large region freed blocks can merge, and pages that are never touched cost nothing.
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"initial_chunk_size_bytes": _CPU_ARENA_BYTES}))


def open_cpu_session(ort: Any, path: str) -> Any:
    options = _session_options(ort, threads=torch.get_num_threads())
    session = ort.InferenceSession(path, options, ["CPUExecutionProvider"], enable_fallback=0)
    _cpu_sessions.add(session)
    return session


def _never_destroy_inherited_sessions() -> None:
    """Keeps a forked process from destroying sessions. Each would wait for its threads, which that process lacks."""
    for session in _cpu_sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))  # a list of them would be emptied at the exit


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_never_destroy_inherited_sessions)


# CUDA

_CUDA_PROVIDER = "CUDAExecutionProvider"
_ARENA_SETTINGS = {
    "arena_extend_strategy": 1,  # a new region is as large as the request, and not the next power of two
    "max_dead_bytes_per_chunk": 2**16,  # by default a tensor may take a block that is 128 MiB too large
}
# The gaps between a stage's tensors, as a share of the tensors. The arena places each without knowing the next, so a
# small one that is freed leaves a hole that a larger cannot use. Most stages need under 25, and attention needs 50.
_GAP_PERCENT = 50

# The ONNX file of y = Conv(x, x), on one float. It is here as bytes because a serving host need not have `onnx`.
_PROBE = bytes.fromhex(
    "080a3a540a110a01780a01781201792204436f6e763a00120570726f62655a1b0a017812160a14080112100a0208010a0208"
    "010a0208010a020801621b0a017912160a14080112100a0208010a0208010a0208010a02080142040a001016"
)


class RegionFootprint(Footprint):
    """A stage's scratch is the region that holds its tensors, with the gaps between them."""

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        return super().scratch_bytes(stage, sizes) * (100 + _GAP_PERCENT) // 100


class CudaProvider:
    """The provider on one GPU. ONNX Runtime shares one arena for each GPU in a process, so all VAEs share this too.

    The arena takes memory from CUDA in regions, and two regions never merge. Left to grow by itself, it holds about
    twice what is ever alive. A limit would only make it fail sooner, and cannot change once the arena exists. So it is
    given one region, which is replaced when a stage needs a larger one.
    """

    def __init__(self, ort: Any, device: torch.device) -> None:
        self._ort, self._device = ort, device
        # A block is reused as soon as its last reader is enqueued, which is safe only if all work is on one stream.
        self.stream = torch.cuda.Stream(device)
        self.region_bytes = 0
        self._lock = threading.RLock()
        arena = ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR
        self._memory = ort.OrtMemoryInfo("Cuda", arena, device.index, ort.OrtMemType.DEFAULT)
        ort.create_and_register_allocator_v2(_CUDA_PROVIDER, self._memory, {}, ort.OrtArenaCfg(_ARENA_SETTINGS))
        self._probe = self.open_session(_PROBE)
        self.free_region()  # this runs a convolution, so cuDNN is known to work too

    def open_session(self, model: str | bytes) -> Any:
        ort = self._ort
        options = _session_options(ort, threads=1)
        # The plan counts a stage's tensors in the order of its file, and frees each after its last reader.
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # the file's order; the default is depth first
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # a fused node would run last
        options.enable_mem_reuse = False  # it would keep a dead tensor for a later one of the same shape
        # A weight inside the region would keep it from ever being freed.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        settings = {
            "device_id": str(self._device.index),
            "user_compute_stream": str(self.stream.cuda_stream),
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_tf32": "0",
        }
        session = ort.InferenceSession(model, options, [(_CUDA_PROVIDER, settings)], enable_fallback=0)
        if session.get_providers()[0] != _CUDA_PROVIDER:
            raise RuntimeError("the session fell back to the CPU")
        return session

    def reserve(self, nbytes: int) -> None:
        """Makes the arena's region at least this large."""
        with self._lock:
            if nbytes <= self.region_bytes:
                return
            self.free_region()
            torch.cuda.empty_cache()  # the plan counts torch's idle blocks as free, but only torch could use them
            # The arena makes a region for this tensor, and keeps the region when the tensor is dropped.
            self._ort.OrtValue.ortvalue_from_shape_and_type([nbytes], np.uint8, memory_info=self._memory)
            self.region_bytes = nbytes

    def free_region(self) -> None:
        """Gives the arena's memory back to CUDA. ONNX Runtime does that only at the end of a run."""
        options = self._ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{self._device.index}")
        with self._lock, torch.cuda.device(self._device):
            self._probe.run(None, {"x": np.ones((1, 1, 1, 1), np.float32)}, options)
            self.region_bytes = 0


@cache
def started_provider(ort: Any, device: torch.device) -> CudaProvider:
    """Returns the GPU's provider, once it has run a convolution. If it cannot, this raises BackendError."""
    if _CUDA_PROVIDER not in ort.get_available_providers():  # this lists what was compiled in, and loads nothing
        raise BackendError("this onnxruntime has no CUDA support; uninstall it, then install onnxruntime-gpu")
    failures = _preload_libraries(ort)
    ort.set_default_logger_severity(_LOG_ERRORS_ONLY)  # or each session warns, wrongly, that it found no CUDA device
    try:
        with torch.cuda.device(device):  # ONNX Runtime changes the current device
            return CudaProvider(ort, device)
    except Exception as error:  # its exception types share no base
        # If a library is missing, its own error says only that the provider is not available.
        cause = "; ".join(failures) or " ".join(str(error).split())
        raise BackendError(f"onnxruntime cannot start on {device} ({cause}); {_remedy(ort)}") from error


def _preload_libraries(ort: Any) -> list[str]:
    """Loads CUDA's libraries from their Python packages, where the provider would not look. Returns what failed."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return [line for line in printed.getvalue().splitlines() if line.startswith("Failed to load")]


def _remedy(ort: Any) -> str:
    own_cuda, torchs_cuda = (str(version).partition(".")[0] for version in (ort.cuda_version, torch.version.cuda))
    if own_cuda != torchs_cuda:
        return (
            f"it is built for CUDA {own_cuda} and torch for CUDA {torchs_cuda}, "
            f"so install a torch for CUDA {own_cuda}, or use another backend"
        )
    return "install halovae with its [onnxruntime-gpu] extra, which brings the CUDA libraries and cuDNN"
