"""Compile image and video VAEs to ONNX, TensorRT or Triton kernels, and run them exactly over one GPU or many."""

import importlib
from typing import TYPE_CHECKING, Any

from halovae._util.overrides import switch_off_onnxruntime_telemetry
from halovae._util.version import __version__
from halovae.errors import HalovaeError, optional_dependencies

if TYPE_CHECKING:
    from halovae import nn
    from halovae.engines.build import build
    from halovae.exporters.export import export
    from halovae.integrations.compiled import compile
    from halovae.integrations.diffusers.accelerate import accelerate, restore
    from halovae.integrations.diffusers.drop_in import as_diffusers
    from halovae.integrations.seedvr import as_seedvr
    from halovae.integrations.wan_wrapper import as_wan_wrapper
    from halovae.io.decoding import decode_file
    from halovae.io.encoding import encode_file
    from halovae.models.registry import register
    from halovae.runtime.vae import VAE, load
    from halovae.tools.family_check import check_family
    from halovae.tools.validation.compare import validate

switch_off_onnxruntime_telemetry()  # already here, since some of our dependencies may import it

__all__ = [
    "VAE",
    "HalovaeError",
    "__version__",
    "accelerate",
    "as_diffusers",
    "as_seedvr",
    "as_wan_wrapper",
    "build",
    "check_family",
    "compile",
    "decode_file",
    "encode_file",
    "export",
    "load",
    "nn",
    "register",
    "restore",
    "validate",
]

# Imported on first use: a serving host lacks the exporter's dependencies, and `--help` should not wait for torch.
_MODULES = {
    "VAE": "runtime.vae",
    "accelerate": "integrations.diffusers.accelerate",
    "as_diffusers": "integrations.diffusers.drop_in",
    "as_seedvr": "integrations.seedvr",
    "as_wan_wrapper": "integrations.wan_wrapper",
    "build": "engines.build",
    "check_family": "tools.family_check",
    "compile": "integrations.compiled",
    "decode_file": "io.decoding",
    "encode_file": "io.encoding",
    "export": "exporters.export",
    "load": "runtime.vae",
    "register": "models.registry",
    "restore": "integrations.diffusers.accelerate",
    "validate": "tools.validation.compare",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module("halovae.nn")
    if name not in _MODULES:
        raise AttributeError(f"module 'halovae' has no attribute {name!r}")
    with optional_dependencies():
        return getattr(importlib.import_module(f"halovae.{_MODULES[name]}"), name)
