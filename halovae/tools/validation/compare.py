"""`halovae.validate`: compares a bundle with the plain whole-clip eager model in float32."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName
from halovae.errors import NonFiniteError
from halovae.models import Autoencoder
from halovae.models.checkpoints.readers import Source
from halovae.runtime.facts import Info
from halovae.runtime.planning.division import Division
from halovae.runtime.vae import VAE, load
from halovae.tools.environment import describe_host
from halovae.tools.parts import run_part
from halovae.tools.validation.diagnose import diagnose
from halovae.tools.validation.metrics import TOLERANCES, measure
from halovae.tools.validation.reference import load_reference, run_reference
from halovae.tools.validation.report import Comparison, Report
from halovae.tools.validation.samples import sample_pixels


@dataclass
class _Outcome:
    """What the bundle made of one part's input."""

    part: PartName
    source: Tensor
    result: Tensor | None  # None if it was not finite
    bands: list[range]  # of all ranks, in latent lines


def validate(
    bundle: str | os.PathLike[str],
    *,
    checkpoint: Source | None = None,
    input: str | os.PathLike[str] | None = None,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    report: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report | None:
    """Compares a bundle with its checkpoint, on the start of a media file or on seeded noise.

    `options` go to `halovae.load`. With a group, rank 0 gets the report, and the others get None. `report` is a folder
    for a page of pictures and plots.
    """
    opened = Bundle(bundle)
    manifest = opened.manifest
    model = load_reference(opened, checkpoint)
    pixels = sample_pixels(Info.of(manifest), input, size, frames)
    with load(bundle, **{**options, "gather": "all"}) as vae:
        outcomes = _run_parts(vae, manifest, model, pixels, decode_their_latents=input is not None)
    if vae.rank != 0:
        return None

    tolerance = TOLERANCES[manifest.dtype]
    folder = Path(report or Path(tempfile.gettempdir(), f"halovae-{opened.id[:8]}"))
    comparisons = []
    for outcome in outcomes:
        comparison = _compare(manifest, outcome, run_reference(model, outcome.part, outcome.source, vae.device))
        if not comparison.passed and vae.strategy != "exact":
            comparison.diagnosis = (
                f"the {vae.strategy} strategy is approximate; this is its distance from the exact result"
            )
        elif not comparison.passed:
            same_bands_alone = {"group": None, "device": vae.device, "tiles": len(outcome.bands), "memory": None}
            with load(bundle, **{**options, **same_bands_alone, "gather": "all"}) as alone:
                comparison.diagnosis = diagnose(alone, opened, model, outcome.part, outcome.source, folder)
        comparisons.append(comparison)

    setup = {
        "vae": manifest.traits.title,
        "dtype": manifest.dtype,
        "backend": vae.backend,
        "device": str(vae.device),
        "ranks": vae.ranks,
        "strategy": vae.strategy,
        **describe_host(vae.device),
    }
    result = Report(setup, tolerance, comparisons)
    if report is not None:
        from halovae.tools.validation.page import write_page  # only the page needs Pillow

        write_page(folder, manifest, result)
    return result


def _run_parts(
    vae: VAE, manifest: Manifest, model: Autoencoder, pixels: Tensor, decode_their_latents: bool
) -> list[_Outcome]:
    """The encoder gets `pixels`. The decoder gets their latents if those are a real picture's, and otherwise noise."""
    traits = manifest.traits
    latent_size = traits.latent_size((pixels.shape[3], pixels.shape[4]))
    outcomes, moments = [], None
    if "encoder" in manifest.parts:
        outcomes.append(_run_part(vae, manifest, "encoder", pixels, latent_size))
        moments = outcomes[0].result
    if "decoder" in manifest.parts:
        if decode_their_latents:
            if moments is None:
                moments = run_reference(model, "encoder", pixels, vae.device)
            latents = moments[:, : traits.latent_channels]
        else:
            shape = traits.input_shape("decoder", traits.latent_frames(pixels.shape[2]), latent_size)
            latents = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        outcomes.append(_run_part(vae, manifest, "decoder", latents, latent_size))
    return outcomes


def _run_part(vae: VAE, manifest: Manifest, part: PartName, source: Tensor, latent_size: tuple[int, int]) -> _Outcome:
    try:
        result = run_part(vae, part, source, torch.device("cpu")).float()
    except NonFiniteError:
        result = None
    return _Outcome(part, source, result, _bands_of_last_request(vae, manifest, latent_size))


def _bands_of_last_request(vae: VAE, manifest: Manifest, latent_size: tuple[int, int]) -> list[range]:
    """It takes every rank to have as many bands as this one. A grid of tiles counts as one band."""
    division = Division(manifest, vae.strategy, vae.ranks)
    geometries = [division.frame_geometry(latent_size, rank) for rank in range(vae.ranks)]
    if division.uses_grid or vae.last_plan is None:
        return [range(geometries[0].full)]
    return [band for geometry in geometries for band in geometry.bands(vae.last_plan.tiles)]


def _compare(manifest: Manifest, outcome: _Outcome, reference: Tensor) -> Comparison:
    if outcome.result is None:
        return Comparison(outcome.part, outcome.source, reference, result=None, metrics=None, passed=False)
    borders = [band.start * manifest.traits.output_scale(outcome.part) for band in outcome.bands[1:]]
    metrics = measure(manifest.traits, outcome.part, outcome.result, reference, manifest.band_dim, borders)
    passed = metrics.within(TOLERANCES[manifest.dtype])
    return Comparison(outcome.part, outcome.source, reference, outcome.result, metrics, passed)
