"""`halovae.validate`: a bundle against the plain whole-clip eager model in float32."""

import os
import tempfile
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import CheckpointError, InputError, NonFiniteError
from halovae.models.checkpoints.readers import Source
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import load_model
from halovae.runtime.backends.torch.backend import full_precision
from halovae.runtime.planning.geometry import Geometry, divide
from halovae.runtime.requests.timeline import pad_frames
from halovae.runtime.vae import VAE, load
from halovae.tools.environment import describe_host
from halovae.tools.validation.diagnose import Diagnosis, diagnose
from halovae.tools.validation.metrics import TOLERANCES, Metrics, measure


@dataclass
class Comparison:
    part: PartName
    source: Tensor
    result: Tensor | None  # None if it was not finite
    bands: int
    borders: list[int]
    reference: Tensor = field(init=False)
    metrics: Metrics | None = None
    passed: bool = False
    diagnosis: Diagnosis | str | None = None


@dataclass
class Report:
    setup: dict[str, Any]
    tolerance: float
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def to_json(self) -> str:
        parts = {
            c.part: {"passed": c.passed, "input": c.source.shape, "metrics": c.metrics, "diagnosis": c.diagnosis}
            for c in self.comparisons
        }
        content = {"passed": self.passed, "tolerance": self.tolerance, **self.setup, "parts": parts}
        return msgspec.json.format(msgspec.json.encode(content, enc_hook=list)).decode()

    def __str__(self) -> str:
        lines = [", ".join(f"{key} {self.setup[key]}" for key in ("dtype", "backend", "device", "ranks", "strategy"))]
        for c in self.comparisons:
            verdict = f"{c.part}: {'pass' if c.passed else 'MISS'} on {'x'.join(map(str, c.source.shape[2:]))}"
            if (m := c.metrics) is None:
                lines.append(f"{verdict}: the result holds NaN or infinity")
            else:
                border = "" if m.border_error is None else f", at band borders {m.border_error:.1e}"
                lines.append(
                    f"{verdict}: relative error {m.relative_error:.1e} (tolerance {self.tolerance:.0e}), "
                    f"largest {m.largest_error:.1e}, worst frame {m.worst_frame_psnr:.1f} dB{border}"
                )
            lines += [f"  {c.diagnosis}"] * (c.diagnosis is not None)
        return "\n".join(lines)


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
    """Compare a bundle with its checkpoint, on the start of a media file or on seeded noise.

    `options` go to `halovae.load`. With a group, rank 0 gets the report and the others None. `report` is a folder for
    a page of pictures and plots.
    """
    opened = Bundle(bundle)
    manifest = opened.manifest
    model = _reference_model(opened, checkpoint)
    pixels = _pixels(opened, input, size, frames)
    with load(bundle, **{**options, "gather": "all"}) as vae:
        comparisons = _run_parts(vae, model, pixels, natural=input is not None)
    if vae._link.rank != 0:
        return None

    tolerance, strategy = TOLERANCES[manifest.dtype], vae._strategy
    folder = Path(report or Path(tempfile.gettempdir(), f"halovae-{opened.id[:8]}"))
    for c in comparisons:
        c.reference = _eager(model, c.part, c.source, vae.device)
        if c.result is not None:
            c.metrics = measure(manifest.traits, c.part, c.result, c.reference, manifest.band_dim, c.borders)
            c.passed = c.metrics.within(tolerance)
        if not c.passed and strategy != "exact":
            c.diagnosis = f"the {strategy} strategy is approximate; this is its distance from the exact result"
        elif not c.passed:
            alone: dict[str, Any] = {**options, "group": None, "device": vae.device, "tiles": c.bands, "memory": None}
            with load(bundle, **alone) as again, full_precision():
                c.diagnosis = diagnose(again, model, c.part, c.source, tolerance, folder)
            c.diagnosis = c.diagnosis or "no stage diverges on one rank: suspect the other ranks, or the link to them"
    setup = {"vae": manifest.traits.title, "dtype": manifest.dtype, "backend": vae.backend, "device": str(vae.device)}
    result = Report(
        {**setup, "ranks": vae._link.size, "strategy": strategy, **describe_host(vae.device)}, tolerance, comparisons
    )
    if report is not None:
        from halovae.tools.validation.page import write_page

        write_page(folder, manifest, result)
    return result


def _reference_model(bundle: Bundle, checkpoint: Source | None) -> Autoencoder:
    origin = bundle.manifest.checkpoint
    if checkpoint is None:
        if origin.hub_id is None:
            raise InputError(f"{bundle.quoted} was exported from a local checkpoint; name it with --checkpoint")
        checkpoint = f"{origin.hub_id}@{origin.revision}"
    model = load_model(checkpoint, config=origin.overrides)
    if (found := model.fingerprint()) != origin.sha256:
        raise CheckpointError(
            f"this is not the checkpoint that {bundle.quoted} was exported from: "
            f"its weights hash to {found[:12]}, not {origin.sha256[:12]}"
        )
    with torch.device("meta"):  # a copy, so that a caller's live model keeps its type and its device
        reference = type(model)(model.config)
    reference.load_state_dict({key: value.float() for key, value in model.state_dict().items()}, assign=True)
    return reference.requires_grad_(False)


def _pixels(
    bundle: Bundle, path: str | os.PathLike[str] | None, size: tuple[int, int] | None, frames: int | None
) -> Tensor:
    """By default, enough frames to run every program and to join two windows."""
    traits = bundle.manifest.traits
    if frames is None:
        latents = traits.windows.span + traits.windows.latents if traits.windows else 4 if traits.time_stride else 1
        frames = traits.pixel_frames(latents)
    if frames < 1:
        raise InputError(f"`frames` must be at least 1, found {frames}")
    if path is None:
        size = size or ((traits.tiling.side + 32, 96) if traits.tiling else (128, 96))
        shape = (1, traits.pixel_channels[0], frames, *(lines * traits.stride for lines in traits.latent_size(size)))
        pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    else:
        from halovae.io.encoding import to_pixels
        from halovae.io.media import read_clip

        info, pictures = read_clip(Path(path))
        rows, columns = size or (info.height, info.width)
        top, left = max(info.height - rows, 0) // 2, max(info.width - columns, 0) // 2
        pixels = to_pixels(
            bundle.manifest, [p[top : top + rows, left : left + columns] for p in islice(pictures, frames)]
        )
    return pad_frames(pixels, traits.pixel_frames(traits.latent_frames(pixels.shape[2])))


def _run_parts(vae: VAE, model: Autoencoder, pixels: Tensor, natural: bool) -> list[Comparison]:
    """The decoder gets the latents of `pixels` if those are `natural`, and noise otherwise."""
    manifest, traits = vae._manifest, vae._manifest.traits
    rows, columns = (side // traits.stride for side in pixels.shape[3:])
    geometry = Geometry(*manifest.oriented(rows, columns), ranks=vae._link.size)
    comparisons: list[Comparison] = []
    for part in (part for part in PARTS if part in manifest.parts):
        if part == "encoder":
            source = pixels
        elif natural:
            encoded = comparisons[0].result if comparisons else None
            source = (_eager(model, "encoder", pixels, vae.device) if encoded is None else encoded).chunk(2, dim=1)[0]
        else:
            shape = (1, traits.latent_channels, traits.latent_frames(pixels.shape[2]), rows, columns)
            source = torch.randn(shape, generator=torch.Generator().manual_seed(1))
        try:
            result = vae._whole(part, source, "cpu").float()
        except NonFiniteError:
            result = None
        plan = vae._executor.last_plan
        banded = manifest.parts[part].banded and vae._strategy == "exact"
        shares = geometry.shares if banded else [range(geometry.full)]
        bands = [band for share in shares for band in divide(share, plan.arrangement.tiles if plan and banded else 1)]
        borders = [band.start * traits.output_scale(part) for band in bands[1:]]
        comparisons.append(Comparison(part, source, result, len(bands), borders))
    return comparisons


def _eager(model: Autoencoder, part: PartName, x: Tensor, device: torch.device) -> Tensor:
    try:
        with full_precision():
            return model.to(device).run(part, x.to(device)).cpu()
    except torch.OutOfMemoryError as error:
        raise InputError(
            f"the eager model does not fit on {device} at {tuple(x.shape[2:])}; lower --size or --frames"
        ) from error
