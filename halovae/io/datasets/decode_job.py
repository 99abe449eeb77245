"""The job of `decode-all`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path, PurePath

from msgspec.structs import replace
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError, check_choice
from halovae.io.datasets.jobs import Conversion, Item, Job, Outline, Task
from halovae.io.decoding import Decoding, frames_to_write
from halovae.io.latents import SUFFIXES, Space, read_latents
from halovae.io.media import WriteOptions
from halovae.io.media.encoders import CONTAINERS
from halovae.io.media.write_pictures import FOLDER_SUFFIXES, PICTURE_KINDS
from halovae.runtime.inputs import checked_numbers
from halovae.runtime.request import ProgressHook
from halovae.runtime.tensors import frame_format
from halovae.runtime.vae import VAE, Info


@dataclass(frozen=True)
class DecodeOptions:
    """The flags of `decode-all`."""

    to: str | None = None
    latent_space: Space | None = None
    latent_layout: str | None = None
    fps: Fraction | None = None
    codec: str | None = None
    pix_fmt: str | None = None
    crf: float | None = None
    timestep: float | None = None


class DecodeJob(Job):
    part: PartName = "decoder"
    suffixes: Collection[str] = SUFFIXES

    def __init__(self, info: Info, options: DecodeOptions) -> None:
        frame_format(info.traits, "decoder")  # raises if no file can hold the results
        checked_numbers(info.traits, options.timestep)
        self._info, self._options = info, options
        self._to = None if options.to is None else options.to.lower().removeprefix(".")
        if self._to is not None:
            check_choice("--to", self._to, [suffix[1:] for suffix in (*PICTURE_KINDS, *CONTAINERS)])
        if f".{self._to}" in PICTURE_KINDS and (options.codec is not None or options.crf is not None):
            raise InputError(f"--codec and --crf are for videos, and not for --to {self._to}; leave them out")

    @property
    def settings(self) -> str:
        options = self._options
        reading = f"{options.latent_space} {options.latent_layout} {options.timestep}"
        return f"{self._to} {reading} {options.fps} {options.codec} {options.pix_fmt} {options.crf}"

    def outline(self, item: Item) -> Outline:
        source, stride = Path(item.source), self._info.stride
        file = read_latents(source, self._info, self._options.latent_layout)
        frames, (*_, rows, columns) = frames_to_write(self._info, source, file), file.shape
        return Outline(str(self._output(item, frames)), frames, rows * stride, columns * stride)

    def _output(self, item: Item, frames: int) -> PurePath:
        """a.png.safetensors gives a.png, and a.jpg.safetensors a.jpg.png. A folder of frames has no dot in its name."""
        base, to = PurePath(item.name).with_suffix(""), self._to or ("png" if frames == 1 else "mp4")
        if frames > 1 and to in FOLDER_SUFFIXES:
            return base.with_name(base.name.replace(".", "_"))
        return base if base.suffix.lower() == f".{to}" else base.with_name(f"{base.name}.{to}")

    def open(self, vae: VAE, task: Task, out: Path) -> Conversion:
        options = self._options
        decoding = Decoding(vae, Path(task.item.source), options.latent_space, options.latent_layout, options.fps)
        if decoding.clip is not None:  # or each would advise --audio-from, which this command lacks
            decoding.clip = replace(decoding.clip, has_sound=False)

        def write(results: Iterator[Tensor]) -> None:
            decoding.write(out, decoding.frames(results), self._write_options(out))

        return Conversion(decoding.latents(), partial(decoding.run, device="cpu", timestep=options.timestep), write)

    def _write_options(self, out: Path) -> WriteOptions:
        """Where the outputs are both videos and pictures, the flags are for the videos."""
        options = self._options
        if out.suffix.lower() in CONTAINERS:
            return WriteOptions(options.codec, options.pix_fmt, options.crf)
        pixel_format = None if self._to is None else options.pix_fmt
        return WriteOptions(None if out.suffix else self._to, pixel_format, replaces_frames=True)

    def run_stills(self, vae: VAE, stills: Tensor, progress: ProgressHook) -> Tensor:
        return vae.decode(stills, device="cpu", progress=progress, timestep=self._options.timestep)
