"""Chooses a backend: the one that is named, or else the fastest that is ready."""

import logging

import torch

from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError, check_choice
from halovae.runtime.backends.base import Backend, KernelCheckError
from halovae.runtime.backends.names import ONNXRUNTIME, TENSORRT, TENSORRT_RTX, TORCH, TRITON
from halovae.runtime.backends.onnxruntime.backend import OnnxRuntime
from halovae.runtime.backends.tensorrt.backend import TensorRT
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.backends.triton.backend import Triton
from halovae.runtime.backends.tuning import NO_CHOICES, UNTUNED, TunedChoices
from halovae.runtime.planning.footprint import Footprint
from halovae.runtime.planning.plan import JoinedPrograms

log = logging.getLogger("halovae")

BACKENDS: dict[str, type[Backend]] = {
    TENSORRT: TensorRT,
    TENSORRT_RTX: TensorRT,
    TRITON: Triton,
    ONNXRUNTIME: OnnxRuntime,
    TORCH: Torch,
}

_FASTEST_FIRST = {  # by the type of device; only torch runs on any other
    "cuda": (TENSORRT, TENSORRT_RTX, TRITON, TORCH, ONNXRUNTIME),
    "cpu": (ONNXRUNTIME, TORCH),
}
WITH_CUDA_GRAPHS = (TRITON, TORCH)


def backends_for(device: torch.device, compile: bool = False, cuda_graphs: bool = False) -> tuple[str, ...]:
    """Returns the backends that have these options, in the order of their usual speed on such a device."""
    if compile:
        return (TORCH,)
    return WITH_CUDA_GRAPHS if cuda_graphs else _FASTEST_FIRST.get(device.type, (TORCH,))


def open_backend(
    name: str | None,
    bundle: Bundle,
    device: torch.device,
    compile: bool,
    cuda_graphs: bool,
    memory: int | None = None,
    tuned: TunedChoices = NO_CHOICES,
) -> Backend:
    """Opens the backend of this name, or with no name the fastest that can run the bundle on the device."""
    if name is not None:
        check_choice("backend", name, BACKENDS)
    if compile and name not in (None, TORCH):
        raise InputError(f"compile is an option of the torch backend, not of {name}")
    if cuda_graphs and name not in (None, *WITH_CUDA_GRAPHS):
        raise InputError(f"cuda_graphs is an option of the triton and torch backends, not of {name}")
    if cuda_graphs and device.type != "cuda":
        raise BackendError(f"CUDA graphs need a CUDA device, and this is {device}")

    def open_named(name: str) -> Backend:
        return BACKENDS[name](name, bundle, device, memory, tuned.by_backend.get(name, UNTUNED))

    if compile:
        return Torch(TORCH, bundle, device, memory, compile=True)
    if name is not None:
        return open_named(name)

    reasons = []
    for candidate in sorted(backends_for(device, cuda_graphs=cuda_graphs), key=lambda each: each != tuned.fastest):
        try:
            backend = open_named(candidate)
        except BackendError as error:
            # It is normal for a backend not to be set up, but a kernel that fails its check is a fault.
            level = logging.WARNING if isinstance(error, KernelCheckError) else logging.INFO
            log.log(level, "passing over %s: %s", candidate, error)
            reasons.append(f"{candidate}: {error}")
            continue
        if candidate == TORCH and device.type == "cuda":
            log.warning("only the torch backend is ready, which on a GPU is slower than eager PyTorch unless compiled")
        return backend
    raise BackendError(f"no backend can run {bundle.quoted} on {device}. {'. '.join(reasons)}")


def offline_backend(
    name: str, bundle: Bundle, part: PartName, memory: int | None = None
) -> tuple[Footprint, JoinedPrograms | None]:
    """Returns what the planner must know of a backend, which need not be able to run here."""
    check_choice("backend", name, BACKENDS)
    return BACKENDS[name].offline(bundle, part, memory)
