"""What TensorRT-RTX adds to the runtime. Its engines hold no kernels: it compiles them on the GPU that runs them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halovae._util.files import system_reason, write_atomically
from halovae.errors import BackendError, HalovaeError
from halovae.runtime.backends.names import TENSORRT, TENSORRT_RTX, TRITON
from halovae.runtime.backends.tensorrt.library import call_with_errors
from halovae.runtime.backends.tensorrt.runtime import Owned, Runtime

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


class RtxRuntime(Runtime):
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
        """Without the saved kernels a run only starts later, so nothing here is an error."""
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
