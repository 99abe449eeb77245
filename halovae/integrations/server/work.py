"""What a request asks of the VAE, once its body has been read. Only `compute` runs on the VAE's thread."""

from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from halovae._util.background import read_ahead
from halovae.bundle.traits import PartName
from halovae.io.media.sent_video import as_floats
from halovae.io.pixels import time_axis, to_pixels
from halovae.runtime.tensors import Output
from halovae.runtime.vae import VAE

CheckWanted: TypeAlias = Callable[[], None]  # raises once nobody wants the result
Pieces: TypeAlias = Generator[Tensor, None, None]  # of a result, on the host

_FRAMES_PER_READ = 4  # they wait in the host's memory as float32


@dataclass(frozen=True)
class WholeCall:
    """One call of `vae.decode`, or of `vae.encode` for the posterior's mean. Its input and result have a time axis."""

    part: PartName
    x: Tensor
    output: Output = "float"
    timestep: float | None = None

    def batch_key(self) -> Hashable | None:
        """Returns what is equal for all stills that can be joined, or None if these must run alone.

        Values that are not finite would make a whole batch fail.
        """
        if self.x.shape[time_axis(self.x)] > 1 or not self.x.isfinite().all():
            return None
        return self.part, self.x.shape[1:], self.x.dtype, self.output, self.timestep

    def compute(self, vae: VAE, check_wanted: CheckWanted) -> Pieces:
        def progress(done: int, total: int) -> None:
            check_wanted()

        if self.part == "encoder":
            yield vae.encode(self.x, progress=progress).mean.cpu()
        else:
            yield vae.decode(self.x, device="cpu", progress=progress, output=self.output, timestep=self.timestep)


def joined(calls: Sequence[WholeCall]) -> WholeCall:
    """Returns one call for the items of all, in their order. They must have one `batch_key`."""
    return replace(calls[0], x=torch.cat([call.x for call in calls]))


@dataclass(frozen=True)
class StreamedDecode:
    """Decodes clips in turn, and gives their frames as they are made."""

    latents: Tensor
    output: Output
    timestep: float | None

    def compute(self, vae: VAE, check_wanted: CheckWanted) -> Pieces:
        for clip in self.latents.split(1):
            stream = vae.decode_stream(
                [clip], device="cpu", output=self.output, timestep=self.timestep, length=clip.shape[2]
            )
            with closing(stream):
                yield from stream


@dataclass(frozen=True)
class StreamedEncode:
    """Encodes a video's frames a few at a time, and gives the whole mean at the end."""

    frames: np.ndarray  # as `read_sent_video` gives them
    block: int  # the latents' sides must be multiples of it

    def compute(self, vae: VAE, check_wanted: CheckWanted) -> Pieces:
        def chunks() -> Iterator[Tensor]:
            for start in range(0, len(self.frames), _FRAMES_PER_READ):
                frames = self.frames[start : start + _FRAMES_PER_READ]
                yield to_pixels(vae.info, list(map(as_floats, frames)), self.block)

        means = []
        with (
            closing(read_ahead(chunks())) as pixels,
            closing(vae.encode_stream(pixels, device="cpu", pad=True)) as posteriors,
        ):
            for posterior in posteriors:
                check_wanted()
                means.append(posterior.mean)
        yield torch.cat(means, dim=2)


Work: TypeAlias = WholeCall | StreamedDecode | StreamedEncode
