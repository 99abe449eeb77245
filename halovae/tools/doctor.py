"""`halovae doctor`: what can run here, and what to install for the rest."""

import importlib.util
import shutil
import tempfile
from importlib import metadata

import torch
import torch.distributed as dist

from halovae._util.devices import describe_host
from halovae.bundle.folder import Bundle
from halovae.demo import TOY
from halovae.errors import EXTRAS, BackendError, HalovaeError, optional_dependencies
from halovae.runtime.backends.choice import BACKENDS
from halovae.runtime.backends.names import TENSORRT_MODULES, TRITON
from halovae.runtime.backends.tensorrt.library import gpu_of
from halovae.runtime.backends.triton.backend import Triton

_NAME_WIDTH = 14


def examine() -> str:
    """Returns the text that the command prints."""
    devices = [torch.device("cpu")]
    if torch.cuda.device_count() > 0:
        devices.append(torch.device("cuda", torch.cuda.current_device()))

    lines = [_row(name, fact) for name, fact in _host_facts().items()]
    lines += ["", "backends", *("  " + _row(name, _backend_state(name, devices)) for name in BACKENDS)]
    lines += ["", "extras", *("  " + _row(extra, _extra_state(extra)) for extra in dict.fromkeys(EXTRAS.values()))]
    return "\n".join(lines)


def _row(name: str, text: str) -> str:
    return name.ljust(_NAME_WIDTH) + text


def _host_facts() -> dict[str, str]:
    host = describe_host(torch.device("cpu"))
    transports = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    facts = {"versions": host["versions"], "cpu": host["hardware"], "gpus": _gpus()}
    facts["ranks over"] = ", ".join(transports) or "nothing: this torch has no distributed support"
    installed = {distribution.name.replace("_", "-") for distribution in metadata.distributions() if distribution.name}
    if "onnxruntime" in installed and "onnxruntime-gpu" in installed:
        facts["conflict"] = "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one"
    return facts


def _gpus() -> str:
    names = [str(gpu_of(torch.device("cuda", index))) for index in range(torch.cuda.device_count())]
    if names:
        return ", ".join(names)
    if torch.version.cuda is not None:
        return f"none: torch is built for CUDA {torch.version.cuda}, and finds no device, or no driver that new"
    reason = f"none: torch {torch.__version__} is built without CUDA"
    if shutil.which("nvidia-smi"):
        reason += ", though there is an NVIDIA driver; install a CUDA build"
    return reason


def _extra_state(extra: str) -> str:
    modules = [module for module in EXTRAS if EXTRAS[module] == extra]
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if missing:
        return f"no: {', '.join(missing)} missing; install halovae with its [{extra}] extra"
    return "ready"


def _backend_state(name: str, devices: list[torch.device]) -> str:
    """Says on which of the devices a backend is ready. If the last and fastest is not among them, it says why."""
    backend = BACKENDS[name]
    ready, refusals = [], {}
    for device in devices:
        try:
            backend.require_ready(name, device)
        except BackendError as error:
            refusals[device] = error
        else:
            ready.append(device)

    fastest = devices[-1]
    if not ready:
        return f"no: {refusals[fastest]}"
    state = "ready on " + " and ".join(device.type for device in ready)
    if name in TENSORRT_MODULES:
        state += ", once `halovae build` has made a bundle's engines"
    elif name == TRITON:
        try:
            state = _describe_kernels(state, ready)
        except HalovaeError as error:
            return f"no: {error}"
    if fastest in refusals:
        state += f"; not on {fastest.type}: {refusals[fastest]}"
    return state


def _describe_kernels(state: str, devices: list[torch.device]) -> str:
    """Adds the check of Triton's kernels that `load` runs, on the toy model. Raises KernelCheckError if one fails."""
    (device,) = devices  # one process has either Triton's compiler or its interpreter
    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = _export_toy_decoder(folder)
        except HalovaeError as error:
            return f"installed, but its kernels are checked here on a model that could not be exported: {error}"
        errors = Triton(TRITON, bundle, device).kernel_errors
    if device.type == "cpu":
        state += ", in Triton's slow interpreter"
    measured = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return f"{state}; in float16 its kernels match their definitions ({measured})"


def _export_toy_decoder(folder: str) -> Bundle:
    with optional_dependencies():
        from halovae.exporters.export import export
    return Bundle(export(TOY, folder, dtype="float16", parts=["decoder"]))
