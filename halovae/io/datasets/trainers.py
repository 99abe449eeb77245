"""The jobs that write the latent caches of musubi-tuner and of sd-scripts, as those trainers name and fill them."""

import logging
import re
import zipfile
from abc import abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch import Tensor

from halovae._util.files import output_file
from halovae.errors import InputError
from halovae.io.datasets.architectures import Architecture
from halovae.io.datasets.buckets import Buckets, Size
from halovae.io.datasets.encode_job import EncodeJob, EncodeOptions
from halovae.io.datasets.jobs import Conversion, Item, Task
from halovae.io.encoding import Encoding, in_srgb
from halovae.io.latents.writer import Array, spooled, write_safetensors
from halovae.io.media.read_video import count_frames
from halovae.io.timing import Excerpt
from halovae.runtime.vae import VAE, Info

log = logging.getLogger("halovae")

# The trainers see no other files.
_PICTURE_SUFFIXES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif"}
_VIDEO_SUFFIXES = {".mp4", ".webm", ".avi", ".mkv", ".mov", ".flv", ".wmv", ".m4v", ".mpg", ".mpeg"}

_MUSUBI_VERSION = "1.0.1"  # of its format
_CLIP_CACHE = re.compile(r"_\d{5}-\d{3,}_\d+x\d+_[^_]+$")  # the end of its name
_ORIGIN_KEY = "halovae_origin"  # in an .npz


def _is_clip(item: Item) -> bool:
    return PurePath(item.name).suffix.lower() in _VIDEO_SUFFIXES


def _stem(item: Item) -> PurePath:
    return PurePath(item.name).with_suffix("")


class _TrainerJob(EncodeJob):
    file_suffix: str

    def __init__(self, info: Info, options: EncodeOptions, buckets: Buckets, architecture: Architecture) -> None:
        super().__init__(info, options, buckets)
        self.architecture, self.ending = architecture, f"_{architecture.name}{self.file_suffix}"
        self.suffixes = _PICTURE_SUFFIXES | _VIDEO_SUFFIXES if architecture.takes_clips else _PICTURE_SUFFIXES

    @property
    def settings(self) -> str:
        return f"{super().settings} {self.architecture.name}"

    def excerpt(self, item: Item) -> Excerpt:
        """A trainer takes the first frame of an animated picture."""
        return super().excerpt(item) if _is_clip(item) else Excerpt(frames=1)

    def open(self, vae: VAE, task: Task, out: Path) -> Conversion:
        item = task.item
        media, frames = self.read(item)
        size = (media.height, media.width)
        frames = self._whole_latent_frames(self.in_bucket(item, media, in_srgb(media, frames)))
        encoding = Encoding(self.info, media, frames, "vae")

        def latents(moments: Iterator[Tensor]) -> Iterator[Tensor]:
            yield from (self.architecture.latents(self.info.traits, chunk, item.name) for chunk in moments)
            if self.output(item, size, encoding.frames_read) != task.outline.output:  # the trainer goes by the name
                raise InputError(f"{item.source} has changed its size or its length since this run began")

        return Conversion(
            encoding.pixels(), encoding.run, lambda moments: self.write(out, item, size, latents(moments))
        )

    def _whole_latent_frames(self, frames: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Drops the last frames if they do not fill a latent frame, where `encode` would pad them."""
        yield next(frames)
        for group in zip(*[frames] * (self.info.time_stride or 1), strict=False):
            yield from group

    @abstractmethod
    def write(self, out: Path, item: Item, size: Size, latents: Iterator[Tensor]) -> None:
        """Writes (1, C, T, H, W) chunks of a source of this size."""

    def review(self, folder: Path, names: Iterator[str], is_current: Callable[[str], bool]) -> None:
        """A trainer takes every file that has the right ending, whatever it was made of."""
        others, example = 0, None
        for place in {folder / PurePath(name).parent for name in names}:
            kinds = set()
            for path in place.glob(f"*{self.ending}"):
                kinds.add(_CLIP_CACHE.search(path.name) is not None)
                if not is_current(str(path.relative_to(folder))):
                    others, example = others + 1, path
            if len(kinds) > 1 and self.architecture.takes_clips:
                log.warning(
                    "%s holds caches of both pictures and clips, and musubi-tuner needs a cache_directory for each; "
                    "move those of one kind, or name the two kinds in two commands",
                    place,
                )
        if others > 0:
            log.warning(
                "%d caches beside the outputs, such as %s, were made with other options, of an older source or by the "
                "trainer. It would read them too, so delete those that you do not want",
                *(others, example),
            )


class MusubiJob(_TrainerJob):
    file_suffix = ".safetensors"

    def measure(self, item: Item) -> tuple[int, int, int]:
        """A clip's name states its length, which only decoding tells for sure."""
        frames, height, width = super().measure(item)
        if _is_clip(item):
            frames = count_frames(Path(item.source), self.options.allow_damaged, self.excerpt(item))
        return frames - (frames - 1) % (self.info.time_stride or 1), height, width

    def output(self, item: Item, size: Size, frames: int) -> str:
        span = f"_00000-{frames:03d}" if _is_clip(item) else ""
        height, width = self._stated_size(item, size)
        return f"{_stem(item)}{span}_{width:04d}x{height:04d}{self.ending}"

    def _stated_size(self, item: Item, size: Size) -> Size:
        """The trainer has scaled a clip by the time that it names it."""
        return self.fit(item, size).bucket if _is_clip(item) else size

    def write(self, out: Path, item: Item, size: Size, latents: Iterator[Tensor]) -> None:
        architecture, (height, width) = self.architecture, self._stated_size(item, size)
        with output_file(out) as partial, spooled(latents, partial.parent) as spool:
            frames, sizes = self.info.traits.pixel_frames(spool.frames), (spool.frames, spool.height, spool.width)
            shape = (spool.channels, *(sizes if architecture.has_time_axis else sizes[1:]))
            key = f"latents_{'x'.join(map(str, sizes if architecture.key_has_frames else sizes[1:]))}_float32"
            metadata = {"architecture": architecture.long_name, "width": str(width), "height": str(height)}
            metadata |= {"format_version": _MUSUBI_VERSION} | ({"frame_count": str(frames)} if _is_clip(item) else {})
            with partial.open("wb") as file:
                write_safetensors(file, {key: Array(shape, spool.planes(range(spool.channels)))}, metadata)


class KohyaJob(_TrainerJob):
    file_suffix = ".npz"
    writes_beside_sources = True

    def output(self, item: Item, size: Size, frames: int) -> str:
        return f"{_stem(item)}_{size[1]:04d}x{size[0]:04d}{self.ending}"

    def write(self, out: Path, item: Item, size: Size, latents: Iterator[Tensor]) -> None:
        (chunk,) = latents
        still = chunk[0, :, 0].numpy()
        arrays: dict[str, Any] = {
            "latents": still,
            "original_size": np.array(size[::-1]),
            "crop_ltrb": np.array(_crop_of_sdxl(size, self.fit(item, size).bucket)),
        }
        if self.architecture.key_has_size:
            ending, origin = f"_{still.shape[1]}x{still.shape[2]}", f"{self.info.checkpoint} {item.stamp}"
            arrays = {name + ending: array for name, array in arrays.items()}
            arrays |= _other_resolutions(out, ending, origin) | {_ORIGIN_KEY: np.array(origin)}
        with output_file(out) as partial, partial.open("wb") as file:
            np.savez(file, **arrays)


def _crop_of_sdxl(size: Size, bucket: Size) -> tuple[float, ...]:
    """Returns the left, top, right and bottom that SDXL is told: of the whole picture, fitted into the bucket."""
    ratio, (rows, columns) = size[1] / size[0], bucket
    width, height = (rows * ratio, rows) if columns / rows > ratio else (columns, columns / ratio)
    left, top = (columns - width) // 2, (rows - height) // 2
    return left, top, left + width, top + height


def _other_resolutions(path: Path, ending: str, origin: str) -> dict[str, np.ndarray]:
    """Returns what an .npz holds for other buckets, unless that was made of another picture or by other weights."""
    try:
        with np.load(path, allow_pickle=False) as old:
            is_outdated = old.get(_ORIGIN_KEY, origin) != origin
            return {} if is_outdated else {name: old[name] for name in old.files if not name.endswith(ending)}
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):  # there is none, or nothing to keep
        return {}
