"""`halovae doctor`: what can run here, and what to install for the rest."""

import importlib.util
import shutil
import tempfile
from importlib import metadata

import torch
import torch.distributed as dist

import halovae
from halovae.bundle.folder import Bundle
from halovae.demo import TOY
from halovae.errors import EXTRAS, BackendError, HalovaeError
from halovae.runtime.backends.base import require
from halovae.runtime.backends.names import TENSORRT_MODULES
from halovae.runtime.backends.tensorrt.backend import gpu_name
from halovae.runtime.backends.triton.backend import Triton, require_triton
from halovae.tools.environment import describe_host


def examine() -> str:
    gpus = [gpu_name(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    host = describe_host(torch.device("cpu"))
    rows = {"versions": host["versions"], "cpu": host["hardware"], "gpus": ", ".join(gpus) or _why_no_gpu()}
    transports = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    rows["ranks over"] = ", ".join(transports) or "nothing: this torch has no distributed support"
    lines = [f"{name:<14}{text}" for name, text in rows.items()] + ["", "backends"]
    for backend in (*TENSORRT_MODULES, "triton", "onnxruntime", "torch"):
        try:
            state = _backend(backend, bool(gpus))
        except HalovaeError as error:
            state = f"no: {error}"
        lines.append(f"  {backend:<14}{state}")
    lines += ["", "extras"]
    absent = [module for module in EXTRAS if importlib.util.find_spec(module) is None]
    for extra in dict.fromkeys(EXTRAS.values()):
        missing = [module for module in absent if EXTRAS[module] == extra]
        state = f"no: {', '.join(missing)} missing; install halovae with its [{extra}] extra" if missing else "ready"
        lines.append(f"  {extra:<14}{state}")
    return "\n".join(lines)


def _why_no_gpu() -> str:
    if torch.version.cuda is None:
        driver = ", though there is an NVIDIA driver; install a CUDA build" if shutil.which("nvidia-smi") else ""
        return f"none: torch {torch.__version__} is built without CUDA{driver}"
    return f"none: torch is built for CUDA {torch.version.cuda}, and finds no device, or no driver that new"


def _backend(name: str, has_gpu: bool) -> str:
    if name == "torch":
        require("onnx_ir", "torch")
        return f"ready on {'cpu and cuda' if has_gpu else 'cpu'}"
    if name == "triton":
        return _triton(torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu"))
    if name in TENSORRT_MODULES:
        require(TENSORRT_MODULES[name], name)
        if has_gpu:
            return "ready on cuda, once `halovae build` has made a bundle's engines"
        return "builds engines, but needs a GPU to run them" if name == "tensorrt-rtx" else "no: it needs a GPU"
    installed = {"onnxruntime", "onnxruntime-gpu"} & {
        (d.name or "").replace("_", "-") for d in metadata.distributions()
    }
    if len(installed) > 1:
        raise BackendError("onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one")
    providers = require("onnxruntime", "onnxruntime-gpu" if has_gpu else "onnxruntime").get_available_providers()
    if has_gpu and "CUDAExecutionProvider" in providers:
        return "ready on cpu and cuda"
    return "ready on cpu" + "; for cuda, replace it with onnxruntime-gpu" * has_gpu


def _triton(device: torch.device) -> str:
    """Run the check that `load` runs, on the toy model's operators."""
    require_triton(device)
    with tempfile.TemporaryDirectory() as folder:
        try:
            bundle = Bundle(halovae.export(TOY, folder, dtype="float16", parts=["decoder"]))
        except HalovaeError as error:
            return f"installed, but its kernels are checked here on a model that could not be exported: {error}"
        errors = Triton("triton", bundle, device).kernel_errors
    where = "on cuda" if device.type == "cuda" else "on cpu, in Triton's slow interpreter"
    checked = ", ".join(f"{name} {error:.0e}" for name, error in errors.items())
    return f"ready {where}; in float16 its kernels match their definitions ({checked})"
