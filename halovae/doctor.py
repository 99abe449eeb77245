"""`halovae doctor`: what can run here, and what to install for the rest."""

import importlib.util
import shutil
from importlib import metadata

import torch
import torch.distributed as dist

from halovae.engines import TENSORRT_MODULES
from halovae.environment import describe_host
from halovae.errors import EXTRAS, BackendError
from halovae.runtime.backends.base import require
from halovae.runtime.backends.trt import gpu_name


def examine() -> str:
    gpus = [gpu_name(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    host = describe_host(torch.device("cpu"))
    rows = {"versions": host["versions"], "cpu": host["hardware"], "gpus": ", ".join(gpus) or _why_no_gpu()}
    transports = [name for name in ("gloo", "nccl") if dist.is_available() and dist.is_backend_available(name)]
    rows["ranks over"] = ", ".join(transports) or "nothing: this torch has no distributed support"
    lines = [f"{name:<14}{text}" for name, text in rows.items()] + ["", "backends"]
    for backend in (*TENSORRT_MODULES, "onnxruntime", "torch"):
        try:
            state = _backend(backend, bool(gpus))
        except BackendError as error:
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
        require("onnx", "torch")
        return f"ready on {'cpu and cuda' if has_gpu else 'cpu'}"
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
