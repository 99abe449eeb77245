"""The job of `encode-all`, which writes halovae's own latent files. The trainers' jobs build on it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.io.datasets.buckets import Buckets, Fit, Size
from halovae.io.datasets.jobs import Conversion, Item, Job, Outline, Task
from halovae.io.encoding import Encoding
from halovae.io.latents import Space
from halovae.io.media import ClipInfo, glance, read_clip
from halovae.io.media.frames import to_bytes
from halovae.io.media.read_pictures import PICTURE_SUFFIXES
from halovae.io.media.read_video import VIDEO_SUFFIXES
from halovae.io.pixels import padded_size, takes_alpha
from halovae.io.timing import Excerpt
from halovae.runtime.request import ProgressHook
from halovae.runtime.vae import VAE, Info


@dataclass(frozen=True)
class EncodeOptions:
    """The flags of `encode-all`."""

    format: str = "halovae"
    architecture: str | None = None
    resolution: Size | None = None
    no_upscale: bool = False
    bucket_step: int | None = None
    min_side: int | None = None
    max_side: int | None = None
    frames: int | None = None
    fps: Fraction | None = None
    latent_space: Space | None = None
    logvar: bool = False
    allow_damaged: bool = False


class EncodeJob(Job):
    part: PartName = "encoder"
    suffixes: Collection[str] = PICTURE_SUFFIXES | VIDEO_SUFFIXES

    def __init__(self, info: Info, options: EncodeOptions, buckets: Buckets | None) -> None:
        self.info, self.options, self.buckets = info, options, buckets

    @property
    def settings(self) -> str:
        """They are written out, so that no new field of the options makes old outputs look unfinished."""
        options, buckets = self.options, self.buckets
        sizes = None if buckets is None else buckets.settings
        space = options.latent_space or ("vae" if self.info.traits.full_vae is None else "own")
        return f"{options.format} {space} {options.logvar} {sizes} {options.frames} {options.fps}"

    def outline(self, item: Item) -> Outline:
        frames, height, width = self.measure(item)
        bucket = self.fit(item, (height, width)).bucket
        return Outline(self.output(item, (height, width), frames), frames, *padded_size(self.info, bucket, block=1))

    def measure(self, item: Item) -> tuple[int, int, int]:
        return glance(Path(item.source), self.options.allow_damaged, self.excerpt(item))

    def output(self, item: Item, size: Size, frames: int) -> str:
        """Returns the output's name. It keeps the source's suffix, since a.png may lie beside a.jpg."""
        return f"{item.name}.safetensors"

    def excerpt(self, item: Item) -> Excerpt:
        return Excerpt(self.options.frames, self.options.fps)

    def fit(self, item: Item, size: Size) -> Fit:
        try:
            return Fit(size, size) if self.buckets is None else self.buckets.fit(size)
        except InputError as error:
            raise InputError(f"cannot encode {item.source}: {error}") from error

    def read(self, item: Item) -> tuple[ClipInfo, Iterator[np.ndarray]]:
        alpha, allow_damaged = takes_alpha(self.info.traits), self.options.allow_damaged
        return read_clip(Path(item.source), alpha, allow_damaged, self.excerpt(item), keep_bytes=True)

    def in_bucket(self, item: Item, media: ClipInfo, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Returns the frames in their bucket, and makes `media` describe them."""
        if self.buckets is None:
            return frames
        size = (media.height, media.width)
        fit = self.fit(item, size)
        media.height, media.width = fit.bucket
        if media.format.bits == 8:  # the trainers scale bytes, and more of those can wait in memory
            frames = map(to_bytes, frames)

        def fitted() -> Iterator[np.ndarray]:
            yield from map(fit.apply, frames)
            if fit.bucket != size:  # the rows no longer take turns between two fields
                media.format = replace(media.format, field_order=None)

        return fitted()

    def open(self, vae: VAE, task: Task, out: Path) -> Conversion:
        media, frames = self.read(task.item)
        encoding = Encoding(self.info, media, self.in_bucket(task.item, media, frames), self.options.latent_space)
        return Conversion(encoding.pixels(), encoding.run, partial(encoding.write, out, logvar=self.options.logvar))

    def run_stills(self, vae: VAE, stills: Tensor, progress: ProgressHook) -> Tensor:
        return vae.encode(stills, progress=progress).moments.cpu()
