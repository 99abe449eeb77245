"""Choosing a backend."""

import logging

import torch

from halovae.bundle.folder import Bundle
from halovae.errors import BackendError, InputError
from halovae.runtime.backends.base import Backend
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.runtime.backends.tensorrt.backend import TensorRT
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.backends.triton.errors import KernelCheckError

log = logging.getLogger("halovae")

BACKENDS: dict[str, type[Backend]] = {
    "tensorrt": TensorRT,
    "tensorrt-rtx": TensorRT,
    "triton": Triton,
    "onnxruntime": OnnxRuntime,
    "torch": Torch,
}
_FASTEST_FIRST = {
    "cuda": ("tensorrt", "tensorrt-rtx", "triton", "torch", "onnxruntime"),
    "cpu": ("onnxruntime", "torch"),
}


def open_backend(name: str | None, bundle: Bundle, device: torch.device, compile: bool, cuda_graphs: bool) -> Backend:
    if name is not None and name not in BACKENDS:
        raise InputError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if compile or cuda_graphs:
        if name not in (None, "torch"):
            raise InputError(f"compile and cuda_graphs are options of the torch backend, not of {name}")
        return Torch("torch", bundle, device, compile, cuda_graphs)
    if name is not None:
        return BACKENDS[name](name, bundle, device)
    reasons = []
    for candidate in _FASTEST_FIRST.get(device.type, ("torch",)):
        try:
            return BACKENDS[candidate](candidate, bundle, device)
        except BackendError as error:
            level = logging.WARNING if isinstance(error, KernelCheckError) else logging.INFO
            log.log(level, "passing over %s: %s", candidate, error)
            reasons.append(f"{candidate}: {error}")
    raise BackendError(f"no backend can run {bundle.quoted} on {device}. {'. '.join(reasons)}")
