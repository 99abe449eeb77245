"""After a miss, finds the first stage whose tensors leave the eager model's, and whether the backend is to blame."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from halovae._util.devices import full_precision
from halovae._util.files import output_file
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.bundle.metrics import TOLERANCES, relative_error
from halovae.bundle.traits import PartName, Traits
from halovae.errors import NonFiniteError
from halovae.exporters.precision import blame_rounding
from halovae.models import Autoencoder
from halovae.runtime.backends.names import ONNXRUNTIME, TENSORRT_MODULES, TENSORRT_RTX, TORCH, TRITON
from halovae.runtime.backends.torch.backend import Torch
from halovae.runtime.execution.tracing import StageCall, Step
from halovae.runtime.timelines import pad_frames
from halovae.runtime.vae import VAE
from halovae.tools.measuring import run_part
from halovae.tools.validation.reference import Reference, within_memory
from halovae.tools.validation.report import Comparison, Diagnosis

_LayerInputs = dict[str, list[Tensor]]  # by layer, one for each of its calls


def outside_cause(eager: Reference, miss: Comparison, device: torch.device) -> str | None:
    """Returns a cause of a miss that lies in no graph, if there is one: in the eager model, or else in the dtype."""
    cause = _source_difference(eager, miss.part, miss.source, device)
    if cause is not None or miss.metrics is None:
        return cause
    with within_memory(device):
        return blame_rounding(eager.model.to(device), miss.part, miss.source, miss.dtype, miss.metrics.needed_tolerance)


def _source_difference(eager: Reference, part: PartName, x: Tensor, device: torch.device) -> str | None:
    """Returns a message if halovae's eager model already differs from the source. No stage is to blame for that."""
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
    """Returns as much of `x` as the eager model's layers see at once."""
    if traits.tiling is not None:
        side = traits.tiling.side // traits.stride * traits.input_scale(part)
        x = x[..., :side, :side]
    window = traits.frames.window_frames(part)
    if (
        traits.windows is not None and window is not None and part == "decoder" and x.shape[2] < window
    ):  # its layers see the padding too
        return pad_frames(x, window)
    return x[:, :, :window]


class _StageChecker:
    """A hook for `vae.trace` that keeps the first call of a stage whose outputs are wrong."""

    def __init__(self, vae: VAE, bundle: Bundle, model: Autoencoder, part: PartName, x: Tensor, folder: Path) -> None:
        self.diagnosis: Diagnosis | None = None
        self._vae, self._bundle, self._folder = vae, bundle, folder
        self._part = bundle.part(part)
        if x.shape[2] == 1 and vae.backend not in TENSORRT_MODULES:
            self._part = self._part.for_stills()
        self._is_a_segment = model.traits.segments is not None
        if self._is_a_segment:
            self._part = self._part.with_only([self._part.opening(x.shape[2]).name])
        self._tolerance = TOLERANCES[self._part.dtype]
        self._step_count = len(self._part.programs_for(x.shape[2]))
        self._latest_start = 0
        self._is_past_the_window = False
        self._torch_backend = Torch(TORCH, bundle, torch.device("cpu"))
        layers = {layer for program in self._part.all_programs for layer in program.probes.values()}
        self._eager_result, self._eager_layer_inputs = _run_eagerly(model, part, x, layers)

    def check(self, step: Step) -> None:
        # An encoder with windows pads the clip into a second one, whose steps count from 0 again.
        self._is_past_the_window |= step.latents.start < self._latest_start
        self._is_past_the_window |= self._is_a_segment and step.latents.start > 0  # a full one is never the last
        call, self._latest_start = step.call, step.latents.start
        if call is None or self.diagnosis is not None or self._is_past_the_window:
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
            self.diagnosis.reproduce = _save_reproduction(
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
                candidates = [self._eager_result]
                if self._part.clamp is not None:
                    output = output.clamp(*self._part.clamp)
            elif program.probes.get(name) in self._eager_layer_inputs:
                layer = program.probes[name]
                candidates = [each / self._part.input_scales.get(layer, 1) for each in self._eager_layer_inputs[layer]]
            else:
                continue
            # A probe does not say which call of a layer it is, so the nearest counts.
            errors = [relative_error(*self._counterparts(output.cpu(), each, steps, call.lines)) for each in candidates]
            worst = max(worst, min(errors))
        return worst

    def _counterparts(self, output: Tensor, eager: Tensor, steps: range, lines: range) -> tuple[Tensor, Tensor]:
        """Returns those frames of one call's `output` that are the clip's, and the same of a whole clip's tensor."""
        if eager.ndim != 5:  # tokens, which are never divided
            return output, eager
        band_dim = self._bundle.manifest.band_dim
        first_line = lines.start * output.shape[band_dim] // len(lines)
        clip = eager[0].transpose(0, 1).narrow(band_dim, first_line, output.shape[band_dim])  # (T, C, H, W)
        first = self._part.first_frame(steps, len(output), self._step_count, len(clip))
        if self._is_a_segment:  # the probe of a tensor that is in pieces is its last
            first = len(clip) - len(output)
        places = first + torch.arange(len(output))
        in_clip = (places >= 0) & (places < len(clip))
        return output[in_clip], clip[places[in_clip]]


def _run_eagerly(model: Autoencoder, part: PartName, x: Tensor, layers: set[str]) -> tuple[Tensor, _LayerInputs]:
    """Returns the eager model's result, and the inputs that it gave to each of `layers`."""
    layer_inputs: _LayerInputs = {}

    def keep_input(layer: str, module: torch.nn.Module, args: tuple[Tensor, ...]) -> None:
        layer_inputs.setdefault(layer, []).append(args[0].cpu())

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(model.get_submodule(layer).register_forward_pre_hook(partial(keep_input, layer)))
        device = next(model.parameters()).device
        result, _ = model.run_chunk(part, x.to(device), **model.traits.sample_numbers(part))
    return result.cpu(), layer_inputs


def _save_reproduction(
    vae: VAE, bundle: Bundle, stage: Stage, inputs: Sequence[Tensor], tolerance: float, folder: Path
) -> str | None:
    """Saves a faulty stage's inputs, and returns a Polygraphy command that runs the stage on them without halovae.

    Returns None for the triton backend, whose kernels Polygraphy cannot run.
    """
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
