"""`halovae.validate`: compares a bundle with its checkpoint in eager PyTorch."""

import os
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from halovae._util.arguments import Count, FrameSize, as_path, checked
from halovae._util.devices import describe_host
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.metrics import measure
from halovae.bundle.traits import PartName
from halovae.errors import InputError, MemoryLimitError, NonFiniteError, optional_dependencies, reporting_memory
from halovae.exporters.precision import blame_rounding
from halovae.io.pixels import takes_alpha, to_pixels
from halovae.models.checkpoints.readers import Source
from halovae.models.checkpoints.settings import describe_settings
from halovae.models.samples import frames_for_all_scenes, sample_latents, sample_pixels
from halovae.runtime.inputs import checked_input, latent_size_of
from halovae.runtime.planning.division import Division
from halovae.runtime.timelines import pad_frames
from halovae.runtime.vae import VAE, Info, load
from halovae.tools.measuring import run_part
from halovae.tools.validation.diagnose import diagnose, source_difference
from halovae.tools.validation.reference import Reference, ReferenceKind, load_reference, within_memory
from halovae.tools.validation.report import Comparison, Diagnosis, Report

_CPU = torch.device("cpu")


class _ValidateOptions(Struct):
    reference: ReferenceKind | None
    size: FrameSize | None
    frames: Count | None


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
    gets the report, and the others follow it and get None. `report` is a folder for a page of pictures and plots.
    """
    asked = checked(_ValidateOptions, reference=reference, size=size, frames=frames)
    clip = None if input is None else as_path("input", input)
    page_folder = None if report is None else as_path("report", report)
    opened = Bundle(bundle)
    with load(bundle, **options) as vae:
        if vae.rank != 0:
            vae.follow()
            return None
        if page_folder is not None:
            with optional_dependencies():  # only the page needs Pillow
                from halovae.tools.validation import page
            page.check_destination(page_folder)
        eager = load_reference(opened, checkpoint, asked.reference)
        with within_memory(_CPU):
            pixels = _pixels_to_check(vae.info, clip, asked.size, asked.frames)
        comparisons = _compare_parts(vae, opened.manifest, eager, pixels, are_samples=clip is None)

    folder = page_folder or Path(tempfile.gettempdir(), f"halovae-{opened.id[:8]}")
    for comparison in comparisons:
        if not comparison.passed:
            comparison.diagnosis = _explain_miss(opened, vae, eager, comparison, folder, options)
    result = Report(_describe_setup(opened, vae, eager, clip, max(each.tiles for each in comparisons)), comparisons)
    if page_folder is not None:
        page.write_page(page_folder, opened.manifest, result)
    return result


def _compare_parts(
    vae: VAE, manifest: Manifest, eager: Reference, pixels: Tensor, are_samples: bool
) -> list[Comparison]:
    """Compares the encoder on `pixels`, and the decoder on their latents."""
    traits, comparisons, moments = manifest.traits, [], None
    if "encoder" in manifest.parts:
        comparisons.append(_compare_part(vae, manifest, eager, "encoder", pixels))
        moments = comparisons[0].result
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
        comparisons.append(_compare_part(vae, manifest, eager, "decoder", latents))
    return comparisons


def _compare_part(vae: VAE, manifest: Manifest, eager: Reference, part: PartName, x: Tensor) -> Comparison:
    """Runs the reference and then the bundle, so that a clip too large for the reference is refused early."""
    checked_input(manifest, part, x)
    vae.release()
    return _run_against(vae, manifest, part, x, eager.run(part, x, vae.device))


def _run_against(vae: VAE, manifest: Manifest, part: PartName, x: Tensor, expected: Tensor) -> Comparison:
    """Runs the bundle, and measures its distance from `expected`."""
    result = metrics = None
    with suppress(NonFiniteError):
        result = run_part(vae, part, x, _CPU).float()
    tiles = 1 if vae.last_plan is None else vae.last_plan.tiles
    bands = _bands(vae, manifest, latent_size_of(manifest.traits, part, x), tiles)
    if result is not None:
        borders = [band.start * manifest.traits.output_scale(part) for band in bands[1:]]
        with within_memory(_CPU):
            metrics = measure(manifest.traits, part, result, expected, manifest.band_dim, borders)
    return Comparison(part, x, expected, result, metrics, manifest.parts[part].dtype, tiles=tiles, bands=len(bands))


def _bands(vae: VAE, manifest: Manifest, latent_size: tuple[int, int], tiles: int) -> list[range]:
    """Returns the latent lines of all ranks' bands, if each has `tiles`. A grid of tiles counts as one band."""
    division = Division(manifest, vae.strategy, vae.ranks)
    geometries = [division.frame_geometry(latent_size, rank) for rank in range(vae.ranks)]
    if division.uses_grid:
        return [range(geometries[0].full)]
    return [band for geometry in geometries for band in geometry.bands(tiles)]


def _explain_miss(
    bundle: Bundle, vae: VAE, eager: Reference, miss: Comparison, folder: Path, options: dict[str, Any]
) -> Diagnosis | str:
    """Looks for the cause in the eager model, then in the dtype, then in each stage, and last in the other ranks."""
    if vae.strategy != "exact":
        return f"the {vae.strategy} strategy is approximate; this is its distance from the exact result"
    part, x = miss.part, miss.source
    one_rank: dict[str, Any] = {"group": None, "gpus": None, "device": vae.device, "tiles": miss.bands, "memory": None}
    try:
        cause: Diagnosis | str | None = source_difference(eager, part, x, vae.device)
        if cause is None and miss.metrics is not None:
            with within_memory(vae.device):
                cause = blame_rounding(eager.model.to(vae.device), part, x, miss.dtype, miss.metrics.needed_tolerance)
        if cause is not None:
            return cause
        with load(bundle.path, **(options | one_rank)) as alone, within_memory(vae.device):
            if cause := diagnose(alone, bundle, eager.model.to(vae.device), part, x, folder):
                return cause
            if vae.ranks > 1 and _run_against(alone, bundle.manifest, part, x, miss.reference).passed:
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
    """Returns a path without those of its bytes that are no text, and that JSON would refuse."""
    return os.fsencode(path).decode(errors="replace")


def _pixels_to_check(info: Info, path: Path | None, size: tuple[int, int] | None, frames: int | None) -> Tensor:
    """Returns generated pictures or the start of a media file, as (1, C, T, H, W) padded to whole latent frames."""
    traits = info.traits
    # The defaults are enough to run every program, and to join two windows and two tiles.
    enough = traits.frames.with_one_more_window(frames_for_all_scenes(traits))
    latent_frames = enough if frames is None else traits.latent_frames(frames)
    if path is None:
        height = 128 if traits.tiling is None else traits.tiling.side + 32
        return sample_pixels(traits, latent_frames, traits.latent_size(size or (height, 96)))
    if frames is None:
        frames = 1 if traits.time_stride is None else traits.pixel_frames(latent_frames)
    pixels = _start_of_file(info, path, size, frames)
    return pad_frames(pixels, traits.pixel_frames(traits.latent_frames(pixels.shape[2])))


def _start_of_file(info: Info, path: Path, size: tuple[int, int] | None, frames: int) -> Tensor:
    """Returns a media file's first frames as pixels, each cropped about its centre."""
    from halovae.io.media import read_clip  # generated pictures need no media libraries

    media, pictures = read_clip(path, alpha=takes_alpha(info.traits))
    height, width = size or (media.height, media.width)
    top, left = max(media.height - height, 0) // 2, max(media.width - width, 0) // 2
    return to_pixels(info, [picture[top : top + height, left : left + width] for picture in islice(pictures, frames)])
