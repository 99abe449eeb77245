"""Stands in for onnxruntime-gpu. It computes with the CPU's provider, and keeps count of the CUDA arena's regions."""

import sys
from types import SimpleNamespace

import onnxruntime
import torch

CUDA = "CUDAExecutionProvider"


class OrtDouble:
    """Takes the module's place. `libraries` are those that are installed, and `regions` the sizes that are held."""

    cuda_version = "13.0"

    def __init__(self):
        self.libraries = {"libcurand.so.10", "libcudnn.so.9"}
        self.loaded = set()
        self.regions = []
        self.free_bytes = 2**40
        self.sessions = []
        self.profile_prefix = None
        self.log_severity = 2
        self.OrtValue = SimpleNamespace(ortvalue_from_shape_and_type=self._allocate)

    def __getattr__(self, name):
        return getattr(onnxruntime, name)

    def get_available_providers(self):
        return [CUDA, "CPUExecutionProvider"]

    def set_default_logger_severity(self, severity):
        self.log_severity = severity

    def preload_dlls(self):
        """As in the real one, it prints what is missing, and says nothing of cuDNN."""
        self.loaded |= self.libraries
        if "libcurand.so.10" not in self.libraries:
            print("Failed to load libcurand.so.10: cannot open shared object file")
            print("Please follow the instructions to install CUDA.")

    def create_and_register_allocator_v2(self, provider, memory, settings, arena):
        if "libcurand.so.10" not in self.loaded:
            raise RuntimeError("CUDA Provider not available, can't get interface for it")
        assert arena.arena_extend_strategy == 1  # or a region would be rounded up to a power of two

    def _allocate(self, shape, dtype, memory_info):
        (nbytes,) = shape
        if sum(self.regions) + nbytes > self.free_bytes:
            raise RuntimeError(f"Failed to allocate memory for requested buffer of size {nbytes}")
        if nbytes > max(self.regions, default=0):
            self.regions.append(nbytes)

    def InferenceSession(self, model, options, providers, enable_fallback):
        self.sessions.append(_Session(self, model, options, dict(providers)[CUDA]))
        return self.sessions[-1]


class _Session:
    def __init__(self, ort, model, options, settings):
        self.ort, self.options, self.settings = ort, options, settings
        if ort.profile_prefix is not None:
            options.enable_profiling, options.profile_file_prefix = True, ort.profile_prefix
        self.real = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])

    def get_providers(self):
        return [CUDA]

    def run(self, outputs, feeds, options):
        if "libcudnn.so.9" not in self.ort.loaded:
            raise RuntimeError("cuDNN is unavailable or disabled for CUDA Execution Provider")
        if options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == f"gpu:{self.settings['device_id']}":
            self.ort.regions.clear()
        return self.real.run(outputs, feeds)

    def io_binding(self):
        real = self.real.io_binding()
        return SimpleNamespace(
            real=real,
            bind_input=lambda port, device, index, *rest: real.bind_input(port, "cpu", 0, *rest),
            bind_output=lambda port, device, index, *rest: real.bind_output(port, "cpu", 0, *rest),
        )

    def run_with_iobinding(self, binding, options):
        self.real.run_with_iobinding(binding.real, options)


def install(monkeypatch):
    """Call it under the stand-in for CUDA."""
    double = OrtDouble()
    monkeypatch.setitem(sys.modules, "onnxruntime", double)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return double
