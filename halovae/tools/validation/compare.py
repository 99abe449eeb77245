"""`halovae.validate`: compares a bundle or a standalone folder with its checkpoint in eager PyTorch."""

import os
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from halovae._util.arguments import Count, FrameSize, as_path, checked
from halovae.bundle.folder import MANIFEST, Bundle
from halovae.bundle.manifest import Manifest
from halovae.bundle.metrics import measure
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import MemoryLimitError, NonFiniteError, optional_dependencies, reporting_memory
from halovae.models.checkpoints.readers import Source
from halovae.runtime.backends.base import require
from halovae.runtime.inputs import checked_input, latent_size_of
from halovae.runtime.planning.division import Division
from halovae.runtime.vae import VAE, load
from halovae.tools.measuring import run_part
from halovae.tools.validation.diagnose import diagnose, outside_cause
from halovae.tools.validation.inputs import compare_parts
from halovae.tools.validation.reference import Exported, Reference, ReferenceKind, within_memory
from halovae.tools.validation.report import Comparison, Diagnosis, Report
from halovae.tools.validation.wanted import RunSetup, Wanted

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
    """Compares a bundle or a standalone folder with its checkpoint, on generated pictures or a media file's start.

    The `reference` is the "source" (a live module itself, or diffusers' class for a diffusers folder) or "halovae"
    (our own eager model). The default is the first that applies. `options` go to `halovae.load`. With a group, rank 0
    gets the report, and the others follow it and get None. `report` is a folder for a page of pictures and plots.

    A standalone folder runs on ONNX Runtime, and of the `options` it takes only `device`.
    """
    asked = checked(_ValidateOptions, reference=reference, size=size, frames=frames)
    clip = None if input is None else as_path("input", input)
    page_folder = None if report is None else as_path("report", report)
    wanted = Wanted(checkpoint, asked.reference, clip, asked.size, asked.frames, page_folder)
    if not _is_standalone(as_path("bundle", bundle)):
        return _validate_bundle(bundle, wanted, options)
    require("onnxruntime", extra="onnxruntime")
    with optional_dependencies():  # a bundle needs no onnxruntime
        from halovae.tools.validation.standalone import validate_standalone
    return validate_standalone(Path(bundle), wanted, options)


def _is_standalone(folder: Path) -> bool:
    with suppress(OSError):  # opening it as a bundle gives the reason
        return not (folder / MANIFEST).exists() and any(any(folder.glob(f"{part}_*.onnx")) for part in PARTS)
    return False


def _validate_bundle(path: str | os.PathLike[str], wanted: Wanted, options: dict[str, Any]) -> Report | None:
    bundle = Bundle(path)
    with load(path, **options) as vae:
        if vae.rank != 0:
            vae.follow()
            return None
        eager, pixels = wanted.prepare(Exported.of(bundle), vae.info)
        compare = partial(_compare_part, vae, bundle.manifest, eager)
        comparisons = compare_parts(vae.info, compare, eager, vae.device, pixels, are_samples=wanted.clip is None)

    folder = wanted.page_folder or Path(tempfile.gettempdir(), f"halovae-{bundle.id[:8]}")
    for comparison in comparisons:
        if not comparison.passed:
            comparison.diagnosis = _explain_miss(bundle, vae, eager, comparison, folder, options)
    run = RunSetup(bundle.path, bundle.id, vae.backend, vae.device, vae.ranks, vae.strategy, bundle.manifest.axis)
    return wanted.report(vae.info, eager, run, comparisons)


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
        cause: Diagnosis | str | None = outside_cause(eager, miss, vae.device)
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
