"""`halovae.validate`: compares a bundle with its checkpoint in eager PyTorch."""

import os
import tempfile
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

import torch
from torch import Tensor

from halovae._util.arguments import as_count, as_path, as_size
from halovae._util.environment import describe_host
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.metrics import measure
from halovae.bundle.traits import PartName
from halovae.errors import (
    InputError,
    MemoryLimitError,
    NonFiniteError,
    check_choice,
    optional_dependencies,
    reporting_memory,
)
from halovae.exporters.precision import blame_rounding
from halovae.models.checkpoints.readers import Source
from halovae.models.checkpoints.settings import describe_settings
from halovae.models.samples import sample_latents
from halovae.runtime.facts import Info
from halovae.runtime.planning.division import Division
from halovae.runtime.requests.inputs import checked_input, latent_size_of
from halovae.runtime.vae import VAE, load
from halovae.tools.parts import run_part
from halovae.tools.validation.diagnose import diagnose, source_difference
from halovae.tools.validation.memory import within_memory
from halovae.tools.validation.reference import Reference, ReferenceKind, load_reference
from halovae.tools.validation.report import Comparison, Diagnosis, Report
from halovae.tools.validation.samples import pixels_to_check

_CPU = torch.device("cpu")


@dataclass
class _Outcome:
    """What the bundle made of one part's input."""

    part: PartName
    source: Tensor
    result: Tensor | None  # None if it was not finite
    expected: Tensor | None  # None if the reference has not run yet
    bands: list[range]  # of all ranks, in latent lines
    tiles: int  # on this rank


@reporting_memory()
def validate(
    bundle: str | os.PathLike[str],
    *,
    checkpoint: Source | None = None,
    reference: ReferenceKind | None = None,
    input: str | os.PathLike[str] | None = None,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    report: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report | None:
    """Compares a bundle with its checkpoint, on the start of a media file or on generated pictures.

    The `reference` is the "source" (a live module itself, or diffusers' class for a diffusers folder) or "halovae"
    (our own eager model). The default is the first that applies. `options` go to `halovae.load`. With a group, rank 0
    gets the report, and the others get None. `report` is a folder for a page of pictures and plots.
    """
    if reference is not None:
        check_choice("reference", reference, get_args(ReferenceKind))
    clip = None if input is None else as_path("input", input)
    size = None if size is None else as_size("size", size)
    frames = None if frames is None else as_count("frames", frames)
    page_folder = None if report is None else as_path("report", report)
    if page_folder is not None:
        with optional_dependencies():  # only the page needs Pillow
            from halovae.tools.validation import page
        page.check_destination(page_folder)
    opened = Bundle(bundle)
    manifest = opened.manifest

    eager = load_reference(opened, checkpoint, reference)
    with within_memory(_CPU):
        pixels = pixels_to_check(Info.of(manifest), clip, size, frames)
    with load(bundle, **{**options, "gather": "all"}) as vae:
        outcomes = _run_parts(vae, manifest, eager, pixels, are_samples=clip is None)
    if vae.rank != 0:
        return None

    folder = page_folder or Path(tempfile.gettempdir(), f"halovae-{opened.id[:8]}")
    comparisons = []
    for outcome in outcomes:
        expected = eager.run(outcome.part, outcome.source, vae.device) if outcome.expected is None else outcome.expected
        with within_memory(_CPU):
            comparison = _compare(manifest, outcome, expected)
        if not comparison.passed:
            comparison.diagnosis = _explain_miss(opened, vae, eager, outcome, comparison, folder, options)
        comparisons.append(comparison)

    setup = _describe_setup(opened, vae, eager, clip, max(outcome.tiles for outcome in outcomes))
    result = Report(setup, comparisons)
    if page_folder is not None:
        page.write_page(page_folder, manifest, result)
    return result


def _explain_miss(
    bundle: Bundle,
    vae: VAE,
    eager: Reference,
    outcome: _Outcome,
    miss: Comparison,
    folder: Path,
    options: dict[str, Any],
) -> Diagnosis | str:
    if vae.strategy != "exact":
        return f"the {vae.strategy} strategy is approximate; this is its distance from the exact result"
    part, x = outcome.part, outcome.source
    same_bands_alone = {"group": None, "gpus": None, "device": vae.device, "tiles": len(outcome.bands), "memory": None}
    try:
        cause: Diagnosis | str | None = source_difference(eager, part, x, vae.device)
        if cause is None and miss.metrics is not None:
            with within_memory(vae.device):
                cause = blame_rounding(eager.model.to(vae.device), part, x, miss.dtype, miss.metrics.needed_tolerance)
        if cause is not None:
            return cause
        with load(bundle.path, **{**options, **same_bands_alone, "gather": "all"}) as alone, within_memory(vae.device):
            if cause := diagnose(alone, bundle, eager.model.to(vae.device), part, x, folder):
                return cause
            on_one_rank = replace(outcome, result=_result_if_finite(alone, part, x))
        if vae.ranks > 1 and _compare(bundle.manifest, on_one_rank, miss.reference).passed:
            return "the same bands pass on one rank: suspect the other ranks, or the link to them"
        return "no single stage leaves the tolerance: their errors add up, or lie in a few frames or lines"
    except MemoryLimitError as error:
        return f"the miss cannot be traced: {error}"


def _describe_setup(bundle: Bundle, vae: VAE, eager: Reference, clip: Path | None, tiles: int) -> dict[str, Any]:
    return {
        "vae": vae.info.title,
        "bundle": _as_text(bundle.path),
        "bundle_id": bundle.id,
        "checkpoint": _as_text(eager.checkpoint_name),
        "checkpoint_sha256": vae.info.checkpoint,
        "reference": eager.kind,
        "reference_class": eager.class_name,
        "unchecked": describe_settings(eager.assumed),
        "input": "generated pictures" if clip is None else _as_text(clip.absolute()),
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "dtype": bundle.manifest.dtype,
        "backend": vae.backend,
        "device": str(vae.device),
        "ranks": vae.ranks,
        "tiles": tiles,
        "strategy": vae.strategy,
        **describe_host(vae.device),
    }


def _as_text(path: str | Path) -> str:
    """A file's name can hold bytes that are no text, and that JSON would refuse."""
    return os.fsencode(path).decode(errors="replace")


def _run_parts(vae: VAE, manifest: Manifest, eager: Reference, pixels: Tensor, are_samples: bool) -> list[_Outcome]:
    """The encoder gets `pixels`, and the decoder their latents."""
    traits = manifest.traits
    outcomes, moments = [], None
    if "encoder" in manifest.parts:
        outcomes.append(_run_part(vae, manifest, eager, "encoder", pixels))
        moments = outcomes[0].result
    if "decoder" in manifest.parts:
        if moments is None and "encoder" in eager.model.parts:
            moments = eager.run("encoder", pixels, vae.device)
        if are_samples:
            latent_size = latent_size_of(traits, "encoder", pixels)
            latents = sample_latents(traits, traits.latent_frames(pixels.shape[2]), latent_size, moments)
        elif moments is None:
            raise InputError(f"{eager.checkpoint_name} has no encoder to make latents of --input; leave it out")
        else:
            latents = moments[:, : traits.latent_channels]
        outcomes.append(_run_part(vae, manifest, eager, "decoder", latents))
    return outcomes


def _run_part(vae: VAE, manifest: Manifest, eager: Reference, part: PartName, source: Tensor) -> _Outcome:
    """The reference goes first, so that a clip too large for it is refused early. With ranks, it must not hold them."""
    checked_input(manifest, part, source)
    expected = None
    if vae.ranks == 1:
        vae.release()
        expected = eager.run(part, source, vae.device)
    result = _result_if_finite(vae, part, source)
    bands = _bands_of_last_request(vae, manifest, latent_size_of(manifest.traits, part, source))
    return _Outcome(part, source, result, expected, bands, tiles=1 if vae.last_plan is None else vae.last_plan.tiles)


def _result_if_finite(vae: VAE, part: PartName, x: Tensor) -> Tensor | None:
    try:
        return run_part(vae, part, x, _CPU).float()
    except NonFiniteError:
        return None


def _bands_of_last_request(vae: VAE, manifest: Manifest, latent_size: tuple[int, int]) -> list[range]:
    """It takes every rank to have as many bands as this one. A grid of tiles counts as one band."""
    division = Division(manifest, vae.strategy, vae.ranks)
    geometries = [division.frame_geometry(latent_size, rank) for rank in range(vae.ranks)]
    if division.uses_grid or vae.last_plan is None:
        return [range(geometries[0].full)]
    return [band for geometry in geometries for band in geometry.bands(vae.last_plan.tiles)]


def _compare(manifest: Manifest, outcome: _Outcome, reference: Tensor) -> Comparison:
    part, metrics = outcome.part, None
    if outcome.result is not None:
        borders = [band.start * manifest.traits.output_scale(part) for band in outcome.bands[1:]]
        metrics = measure(manifest.traits, part, outcome.result, reference, manifest.band_dim, borders)
    return Comparison(part, outcome.source, reference, outcome.result, metrics, manifest.parts[part].dtype)
