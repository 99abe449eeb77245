"""The onnxruntime backend, on the CPU or through CUDA."""

from halovae.runtime.backends.onnxruntime.backend import OnnxRuntime

__all__ = ["OnnxRuntime"]
