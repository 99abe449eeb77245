"""After a miss: the first stage whose tensors leave the eager model's, and whether the backend is to blame."""

import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from halovae._util.files import atomic_file
from halovae.bundle.manifest import Stage
from halovae.bundle.traits import PartName
from halovae.errors import NonFiniteError
from halovae.models.nn.autoencoder import Autoencoder
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.execution.executor import Clip
from halovae.runtime.planning.instructions import Call, Instruction
from halovae.runtime.vae import VAE
from halovae.tools.validation.metrics import relative_error


class Diagnosis(Struct):
    stage: str
    graph: str
    chunk: int
    lines: tuple[int, int]
    error: float
    backend_at_fault: bool
    reproduce: str | None = None

    def __str__(self) -> str:
        where = f"first divergence: {self.stage} ({self.graph}), chunk {self.chunk}, latent lines {self.lines}"
        if not self.backend_at_fault:
            return (
                f"{where}: off by {self.error:.1e}. The backend computes the graph faithfully, so the cause is in "
                "what the stage was given (halo, cache or statistics), in its weights, or in the dtype's range"
            )
        return f"{where}: the backend is off by {self.error:.1e} from PyTorch on the same inputs" + (
            f". To reproduce it:\n{self.reproduce}" if self.reproduce else ""
        )


def diagnose(
    vae: VAE, model: Autoencoder, part: PartName, x: Tensor, tolerance: float, folder: Path
) -> Diagnosis | None:
    """Run `x` again on `vae`, which has no group, checking every call."""
    traits, executor = model.traits, vae._executor
    if traits.windows is not None and traits.tiling is not None:  # one tile of one window
        side = traits.tiling.side // traits.output_scale(part)
        x = x[:, :, : traits.windows.frames if part == "encoder" else traits.windows.span, :side, :side]
    expected = _layer_inputs(model, part, x, {n for p in vae._manifest.parts[part].programs for n in p.probes.values()})
    second_opinion = Torch("torch", vae._bundle, torch.device("cpu"))
    found: list[Diagnosis] = []

    def observe(clip: Clip, call: Instruction, run: Callable[[], Any]) -> None:
        tensors = run()
        if found or not isinstance(call, Call):
            return
        inputs, outputs = ([tensor.cpu() for tensor in side] for side in tensors)
        stage, program = clip.plan.stages[call.step.stage], clip.plan.programs[clip.program]
        again = [torch.empty_like(output) for output in outputs]
        sizes = clip.plan.job.geometry.sizes(vae._manifest, len(call.lines))
        second_opinion.stage_function(call.step.stage, stage, None)(inputs, again, torch.empty(0), sizes)
        if all(output.isfinite().all() for output in again):
            own_error = max(map(relative_error, outputs, again))
        else:
            own_error = 0.0  # the graph itself overflows on these inputs
        error = 0.0
        for name, output in zip(call.step.outputs, outputs, strict=True):
            whole = expected.get("" if name == program.output else program.probes.get(name))
            if whole is not None:
                if name == program.output and clip.plan.part.clamp:
                    output = output.clamp(*clip.plan.part.clamp)
                error = max(error, relative_error(output, _portion(whole, output, clip, call.lines)))
        if max(error, own_error) > tolerance:
            at_fault = own_error > tolerance
            command = _save_reproduction(vae, stage, inputs, folder, tolerance) if at_fault else None
            lines = (call.lines.start, call.lines.stop)
            found.append(
                Diagnosis(stage.title, stage.graph, clip.index, lines, max(error, own_error), at_fault, command)
            )

    executor.observer = observe
    try:
        with suppress(NonFiniteError):
            vae._whole(part, x, None)
    finally:
        executor.observer = None
    return found[0] if found else None


def _layer_inputs(model: Autoencoder, part: PartName, x: Tensor, layers: set[str]) -> dict[str | None, Tensor]:
    """What the eager model gives each of `layers`, and under "" its result."""
    seen: dict[str | None, Tensor] = {}
    with ExitStack() as hooks:
        for name in layers:

            def keep(_: object, args: tuple[Tensor, ...], name: str = name) -> None:
                seen[name] = args[0].cpu()

            hooks.enter_context(model.get_submodule(name).register_forward_pre_hook(keep))
        seen[""] = model.run_chunk(part, x.to(next(model.parameters()).device))[0].cpu()
    return seen


def _portion(whole: Tensor, like: Tensor, clip: Clip, lines: range) -> Tensor:
    """The frames and lines of a whole clip's tensor that one call computes."""
    if whole.ndim != 5:
        return whole
    frames, dim = whole[0].transpose(0, 1), clip.plan.manifest.band_dim
    start = 1 + (clip.index - 1) * len(like) if clip.index else 0
    return frames[start : start + len(like)].narrow(dim, lines.start * like.shape[dim] // len(lines), like.shape[dim])


def _save_reproduction(vae: VAE, stage: Stage, inputs: Sequence[Tensor], folder: Path, tolerance: float) -> str | None:
    if vae.backend == "triton":  # Polygraphy cannot run these kernels
        return None
    try:
        from polygraphy.json import save_json
    except ImportError:
        return "(install halovae's [build] extra, and validate again, to get the stage's inputs and a command)"
    path = folder.absolute() / f"{Path(stage.graph).stem}-inputs.json"
    # Polygraphy feeds runners from NumPy, which has no bfloat16; it casts these back for the graph.
    feed = {
        f"in{i}": (t.float() if t.dtype == torch.bfloat16 else t).contiguous().numpy() for i, t in enumerate(inputs)
    }
    with atomic_file(path) as partial:
        save_json([feed], str(partial))
    shapes = [f"{name}:[{','.join(map(str, array.shape))}]" for name, array in feed.items()]
    runners = ["--trt", "--strongly-typed", "--onnxrt"] if vae.backend.startswith("tensorrt") else ["--onnxrt"]
    runners += ["--providers", "cuda"] * (vae.backend == "onnxruntime" and vae.device.type == "cuda")
    words = ["polygraphy", "run", str(vae._bundle.path / stage.graph), *runners, "--load-inputs", str(path)]
    words += ["--input-shapes", *shapes, "--validate", "--rtol", f"{tolerance:g}", "--atol", f"{tolerance:g}"]
    return "POLYGRAPHY_USE_TENSORRT_RTX=1 " * (vae.backend == "tensorrt-rtx") + shlex.join(words)
