"""After a miss, finds the first stage whose tensors leave the eager model's, and whether the backend is to blame."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from halovae._util.precision import full_precision
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.bundle.traits import PartName, Traits
from halovae.errors import NonFiniteError
from halovae.models import Autoencoder
from halovae.runtime.backends.names import TENSORRT_MODULES, TORCH
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.execution.tracing import StageCall, Step
from halovae.runtime.vae import VAE
from halovae.tools.parts import run_part
from halovae.tools.validation.reference import Reference
from halovae.tools.validation.report import Diagnosis
from halovae.tools.validation.reproduction import save_reproduction


def source_difference(eager: Reference, part: PartName, x: Tensor, device: torch.device) -> str | None:
    """Says so if halovae's eager model already differs from the source. No stage is to blame for that."""
    if eager.source is None:
        return None
    own_result = replace(eager, source=None).run(part, x, device)
    error = relative_error(own_result, eager.run(part, x, device))
    if error <= TOLERANCES["float32"]:
        return None
    return (
        f"halovae's eager model is itself off by {error:.1e} from this {eager.source.name}: "
        "the source has a setting, a patched layer or a hook that its weights and its config do not describe"
    )


def diagnose(vae: VAE, bundle: Bundle, model: Autoencoder, part: PartName, x: Tensor, folder: Path) -> Diagnosis | None:
    """Runs `x` again on `vae`, which has no group, and returns the first call of a stage that diverges."""
    x = _one_tile_of_one_window(model.traits, part, x)
    for clip in x.split(1, dim=2) if model.traits.time_stride is None else [x]:
        with full_precision():
            checker = _StageChecker(vae, bundle, model, part, clip, folder)
            with vae.trace(checker.check), suppress(NonFiniteError):
                run_part(vae, part, clip)
        if checker.diagnosis is not None:
            return checker.diagnosis
    return None


def _one_tile_of_one_window(traits: Traits, part: PartName, x: Tensor) -> Tensor:
    """The eager model's layers see no more than this at once."""
    if traits.tiling is not None:
        side = traits.tiling.side // traits.stride * traits.input_scale(part)
        x = x[..., :side, :side]
    if traits.windows is not None:
        frames = traits.windows.frames if part == "encoder" else traits.windows.span
        x = x[:, :, :frames]
    return x


class _StageChecker:
    def __init__(self, vae: VAE, bundle: Bundle, model: Autoencoder, part: PartName, x: Tensor, folder: Path) -> None:
        self.diagnosis: Diagnosis | None = None
        self._vae, self._bundle, self._folder = vae, bundle, folder
        self._part = bundle.part(part)
        if x.shape[2] == 1 and vae.backend not in TENSORRT_MODULES:
            self._part = self._part.for_stills()
        self._tolerance = TOLERANCES[self._part.dtype]
        self._step_count = model.traits.covered_latent_frames(part, x.shape[2])
        if model.traits.windows is not None:
            self._step_count = len(self._part.programs_for(x.shape[2]))
        self._torch_backend = Torch(TORCH, bundle, torch.device("cpu"))
        layers = {layer for program in self._part.all_programs for layer in program.probes.values()}
        self._eager_result, self._eager_layer_inputs = _run_eagerly(model, part, x, layers)

    def check(self, step: Step) -> None:
        call = step.call
        if call is None or self.diagnosis is not None:
            return
        backend_error = self._error_against_torch(call)
        error = max(backend_error, self._error_against_eager(call, step.latents))
        if error <= self._tolerance:
            return
        stage, lines = self._part.stages[call.stage], (call.lines.start, call.lines.stop)
        backend_at_fault = backend_error > self._tolerance
        self.diagnosis = Diagnosis(stage.title, stage.graph, step.chunk, lines, error, backend_at_fault)
        if backend_at_fault:
            inputs = [tensor.cpu() for tensor in call.inputs.values()]
            self.diagnosis.reproduce = save_reproduction(
                self._vae, self._bundle, stage, inputs, self._tolerance, self._folder
            )

    def _error_against_torch(self, call: StageCall) -> float:
        """Runs the same graph on the same inputs, with PyTorch on the CPU."""
        inputs = [tensor.cpu() for tensor in call.inputs.values()]
        outputs = [tensor.cpu() for tensor in call.outputs.values()]
        expected = [torch.empty_like(output) for output in outputs]
        function = self._torch_backend.stage_function(call.stage, self._part.stages[call.stage], None)
        function(inputs, expected, torch.empty(0), call.sizes)
        if not all(tensor.isfinite().all() for tensor in expected):
            return 0.0  # the graph itself overflows on these inputs, which is not the backend's fault
        return max(map(relative_error, outputs, expected))

    def _error_against_eager(self, call: StageCall, steps: range) -> float:
        """Compares those outputs that have a counterpart in the eager model."""
        by_length = {self._part.length(program): program for program in self._part.long_programs}
        program, worst = by_length.get(len(steps)) or self._part.program(steps.start), 0.0
        for name, output in call.outputs.items():
            if name == program.output:
                eager = self._eager_result
                if self._part.clamp is not None:
                    output = output.clamp(*self._part.clamp)
            elif program.probes.get(name) in self._eager_layer_inputs:
                layer = program.probes[name]
                eager = self._eager_layer_inputs[layer] / self._part.input_scales.get(layer, 1)
            else:
                continue
            if self._part.delay:
                output, expected = self._delayed_portions(eager, output, steps, call.lines)
            else:
                expected = self._portion(eager, output, steps, call.lines)
            worst = max(worst, relative_error(output.cpu(), expected))
        return worst

    def _portion(self, eager: Tensor, output: Tensor, steps: range, lines: range) -> Tensor:
        """Returns the frames and lines of a whole clip's tensor that correspond to one call's `output`."""
        if eager.ndim != 5:  # tokens, which are never divided
            return eager
        frames = self._band_of(eager, output, lines)
        # All steps after the first have equally many frames, so count back from the end.
        frames_from_the_end = (self._step_count - steps.start) * len(output) // len(steps)
        first_frame = 0 if steps.start == 0 else len(frames) - frames_from_the_end
        return frames.narrow(0, first_frame, len(output))

    def _delayed_portions(self, eager: Tensor, output: Tensor, steps: range, lines: range) -> tuple[Tensor, Tensor]:
        """Returns those frames of a delay line's `output` that are the clip's, and their counterparts."""
        frames = self._band_of(eager, output, lines)
        places = torch.arange(len(output)) + steps.start * len(output) // len(steps) - self._part.delay
        in_clip = (places >= 0) & (places < len(frames))
        return output.cpu()[in_clip], frames[places[in_clip]]

    def _band_of(self, eager: Tensor, output: Tensor, lines: range) -> Tensor:
        """Returns all frames of a whole clip's tensor as (T, C, H, W), with just the lines that `output` has."""
        band_dim = self._bundle.manifest.band_dim
        first_line = lines.start * output.shape[band_dim] // len(lines)
        return eager[0].transpose(0, 1).narrow(band_dim, first_line, output.shape[band_dim])


def _run_eagerly(model: Autoencoder, part: PartName, x: Tensor, layers: set[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the eager model's result, and the input that it gave to each of `layers`."""
    layer_inputs: dict[str, Tensor] = {}

    def keep_input(layer: str, module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
        layer_inputs[layer] = args[0].cpu()

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(model.get_submodule(layer).register_forward_pre_hook(partial(keep_input, layer)))
        timestep = model.traits.sample_timestep(part) or 0.0
        result, _ = model.run_chunk(part, x.to(next(model.parameters()).device), timestep=timestep)
    return result.cpu(), layer_inputs
