"""Measures which type each part of a model needs, and which scales keep it within float16's range."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from halovae._util.devices import full_precision
from halovae.bundle.metrics import TOLERANCES, measure
from halovae.bundle.traits import PartName
from halovae.exporters.scaling import Scales, StreamSurvey, scaled
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.rounding import Rounding
from halovae.models.samples import flat_stills, frames_for_all_scenes, sample_latents, sample_pixels

log = logging.getLogger("halovae")

_SAMPLE_SIDE = 64  # in pixels
# An encoder may amplify rounding on only one flat picture in six, as SD 1.5's does. A large photograph has many.
_FLAT_STILLS = 32
_SHARE_OF_TOLERANCE = 0.5  # that the samples may take; the rest is for other pictures, and for the rewrites
_SHARE_OF_RANGE = 1 / 16  # likewise, for the values that no scale can lower
_SCATTER = 3  # between the errors of two runs that round at different places


@dataclass(frozen=True)
class Precision:
    """How one part computes."""

    dtype: str
    scales: Mapping[str, Scales] = field(default_factory=dict)  # by layer


def choose_precisions(model: Autoencoder, named: Mapping[PartName, str | None]) -> dict[PartName, Precision]:
    """Returns the precision of each part in `named`: in the type that it has there, or for None in the one it needs."""
    measured = [part for part, dtype in named.items() if dtype in (None, "float16")]
    runs = _runs_on_samples(model, with_decoder="decoder" in measured) if measured else {}
    precisions = {}
    for part, dtype in named.items():
        if dtype is None:
            dtype = _needed_dtype(runs[part])
        precisions[part] = Precision(dtype, runs[part].scales if dtype == "float16" else {})
    return precisions


def blame_rounding(model: Autoencoder, part: PartName, x: Tensor, dtype: str, error: float) -> str | None:
    """Says so if rounding to `dtype` explains why a bundle's result for `x` needs a tolerance of `error`."""
    if dtype == "float32":
        return None
    rounding, _ = _SampleRun(model, part, x).rounded_to(dtype)
    if not math.isfinite(rounding) or error > _SCATTER * rounding:
        return None
    flag, argument = ("--encoder-dtype", "encoder_dtype") if part == "encoder" else ("--dtype", "dtype")
    return (
        f"the cause is {dtype}'s rounding, which this {part} amplifies: the eager model is itself off by "
        f"{rounding:.1e} if it is rounded so. Use {flag} float32 (`{argument}` in Python)"
    )


class _SampleRun:
    """A part's result in float32 for one input, and the scales that this input calls for."""

    def __init__(self, model: Autoencoder, part: PartName, x: Tensor) -> None:
        self.model, self.part, self._x = model, part, x.to(next(model.parameters()).device)
        with Rounding("float32"), StreamSurvey() as survey:
            self.expected = self._run(model, self._x)
        survey.fix(self.expected)
        self.scales = survey.scales(model)

    def rounded_to(self, dtype: str) -> tuple[float, float]:
        """Returns the tolerance that the worst item then needs, and the largest value that was rounded."""
        model = scaled(self.model, self.scales) if dtype == "float16" else self.model
        x = self._x.to(getattr(torch, dtype)).float()  # a bundle takes it so, whatever its first layer is
        with Rounding(dtype) as rounding:
            result = self._run(model, x)
        items = zip(result.split(1), self.expected.split(1), strict=True)
        errors = [measure(model.traits, self.part, *item, dim=-2, borders=[]).needed_tolerance for item in items]
        return max(errors), rounding.largest

    def _run(self, model: Autoencoder, x: Tensor) -> Tensor:
        with torch.no_grad(), full_precision(), torch.autocast(x.device.type, enabled=False):
            return model.run(self.part, x.clone(), **model.traits.sample_numbers(self.part))


def _sample_size(model: Autoencoder) -> tuple[int, int]:
    side = max(_SAMPLE_SIDE // max(model.traits.stride, model.block_side), 2)
    return side, side


def _runs_on_samples(model: Autoencoder, with_decoder: bool) -> dict[PartName, _SampleRun]:
    traits = model.traits
    frames, size = frames_for_all_scenes(traits), _sample_size(model)
    runs: dict[PartName, _SampleRun] = {}
    moments = None
    if "encoder" in model.parts:
        runs["encoder"] = _SampleRun(model, "encoder", sample_pixels(traits, frames, size))
        moments = runs["encoder"].expected.cpu()
    if with_decoder:
        runs["decoder"] = _SampleRun(model, "decoder", sample_latents(traits, frames, size, moments))
    return runs


def _needed_dtype(run: _SampleRun) -> str:
    """Returns the fastest type that is exact enough. bfloat16 rounds more, so it serves only for lack of range."""
    traits = run.model.traits
    dtype: str = traits.half
    error, largest = run.rounded_to(dtype)
    if dtype == "float16" and not largest <= _SHARE_OF_RANGE * torch.finfo(torch.float16).max:
        log.info("the %s reaches %.2g where no scale can help, which is too much for float16", run.part, largest)
        dtype = "bfloat16"
        error, _ = run.rounded_to(dtype)
    allowed = _SHARE_OF_TOLERANCE * TOLERANCES[dtype]
    if run.part == "encoder" and error <= allowed:
        stills = flat_stills(traits, _FLAT_STILLS, _sample_size(run.model))
        error, _ = _SampleRun(run.model, "encoder", stills).rounded_to(dtype)
    if error <= allowed:
        return dtype
    log.info("the %s needs float32: in %s, it would be off by %.1e on sample pictures", run.part, dtype, error)
    return "float32"
