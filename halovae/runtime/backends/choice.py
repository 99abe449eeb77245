"""Chooses a backend: the one that is named, or else the fastest that is ready."""

import logging

import torch

from halovae.bundle.folder import Bundle
from halovae.errors import BackendError, InputError, check_choice
from halovae.runtime.backends.base import Backend
from halovae.runtime.backends.names import BACKEND_NAMES, ONNXRUNTIME, TENSORRT, TENSORRT_RTX, TORCH, TRITON
from halovae.runtime.backends.onnxruntime import OnnxRuntime
from halovae.runtime.backends.tensorrt.backend import TensorRT
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.backends.triton.errors import KernelCheckError
from halovae.runtime.planning.footprint import Footprint

log = logging.getLogger("halovae")

_CLASSES: dict[str, type[Backend]] = {
    TENSORRT: TensorRT,
    TENSORRT_RTX: TensorRT,
    TRITON: Triton,
    ONNXRUNTIME: OnnxRuntime,
    TORCH: Torch,
}
# BACKEND_NAMES alone decides which backends exist. A name that has no class fails here, on import.
BACKENDS = {name: _CLASSES[name] for name in BACKEND_NAMES}

_FASTEST_FIRST = {  # by the type of device; only torch runs on any other
    "cuda": (TENSORRT, TENSORRT_RTX, TRITON, TORCH, ONNXRUNTIME),
    "cpu": (ONNXRUNTIME, TORCH),
}


def open_backend(name: str | None, bundle: Bundle, device: torch.device, compile: bool, cuda_graphs: bool) -> Backend:
    """Opens the backend of this name, or with no name the fastest that can run the bundle on the device."""
    if name is not None:
        check_choice("backend", name, BACKENDS)
    if compile or cuda_graphs:
        if name not in (None, TORCH):
            raise InputError(f"compile and cuda_graphs are options of the torch backend, not of {name}")
        return Torch(TORCH, bundle, device, compile, cuda_graphs)
    if name is None:
        return _open_fastest(bundle, device)
    return BACKENDS[name](name, bundle, device)


def footprint_of(name: str, bundle: Bundle) -> Footprint:
    """Returns how to count a backend's memory for this bundle. The backend need not be able to run here."""
    check_choice("backend", name, BACKENDS)
    return BACKENDS[name].footprint_for(bundle)


def _open_fastest(bundle: Bundle, device: torch.device) -> Backend:
    reasons = []
    for name in _FASTEST_FIRST.get(device.type, (TORCH,)):
        try:
            return BACKENDS[name](name, bundle, device)
        except BackendError as error:
            # It is normal for a backend not to be set up, but a kernel that fails its check is a fault.
            level = logging.WARNING if isinstance(error, KernelCheckError) else logging.INFO
            log.log(level, "passing over %s: %s", name, error)
            reasons.append(f"{name}: {error}")
    raise BackendError(f"no backend can run {bundle.quoted} on {device}. {'. '.join(reasons)}")
