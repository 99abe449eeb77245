"""Saves a faulty stage's inputs, with a Polygraphy command that runs the stage on them without halovae."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from halovae._util.files import output_file
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.runtime.backends.names import ONNXRUNTIME, TENSORRT_MODULES, TENSORRT_RTX, TRITON
from halovae.runtime.vae import VAE


def save_reproduction(
    vae: VAE, bundle: Bundle, stage: Stage, inputs: Sequence[Tensor], tolerance: float, folder: Path
) -> str | None:
    """Returns the command, or None for the triton backend, whose kernels Polygraphy cannot run."""
    if vae.backend == TRITON:
        return None
    try:
        from polygraphy.json import save_json
    except ImportError:
        return "(install halovae's [build] extra, and validate again, to get the stage's inputs and a command)"

    feed = {}
    for port, tensor in zip(stage.input_ports, inputs, strict=True):
        if tensor.dtype == torch.bfloat16:  # NumPy has no such type; Polygraphy casts it back for the graph
            tensor = tensor.float()
        feed[port] = tensor.contiguous().numpy()
    path = folder.absolute() / f"{Path(stage.graph).stem}-inputs.json"
    with output_file(path) as partial:
        save_json([feed], str(partial))

    shapes = [f"{port}:[{','.join(map(str, array.shape))}]" for port, array in feed.items()]
    words = ["polygraphy", "run", str(bundle.path / stage.graph), *_runner_flags(vae), "--load-inputs", str(path)]
    words += ["--input-shapes", *shapes, "--validate", "--rtol", f"{tolerance:g}", "--atol", f"{tolerance:g}"]
    variables = ["ORT_DISABLE_TELEMETRY=1"]
    if vae.backend == TENSORRT_RTX:
        variables.append("POLYGRAPHY_USE_TENSORRT_RTX=1")
    return " ".join([*variables, shlex.join(words)])


def _runner_flags(vae: VAE) -> list[str]:
    if vae.backend in TENSORRT_MODULES:
        return ["--trt", "--strongly-typed", "--onnxrt"]
    if vae.backend == ONNXRUNTIME and vae.device.type == "cuda":
        return ["--onnxrt", "--providers", "cuda"]
    return ["--onnxrt"]
