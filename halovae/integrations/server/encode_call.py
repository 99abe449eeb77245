"""A request to `/encode`: a tensor or a picture, as diffusers' `remote_encode` sends them, or an MP4."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.errors import InputError, NonFiniteError
from halovae.integrations.server.calls import (
    Answer,
    FloatType,
    Length,
    Scaling,
    as_tensor,
    tensor_answer,
    tensor_bytes,
)
from halovae.integrations.server.limits import Extent, ServerLimits
from halovae.integrations.server.work import CheckWanted, StreamedEncode, WholeCall, Work
from halovae.io.media.read_pictures import is_png_or_jpeg, read_sent_picture
from halovae.io.media.sent_video import SAMPLE, ReaderLimits, as_floats, is_mp4, read_sent_video
from halovae.io.pixels import padded_size, takes_alpha, time_axis, to_pixels
from halovae.runtime.inputs import check_length
from halovae.runtime.vae import VAE


class EncodeQuery(Scaling):
    """The parameters of `/encode`. With no shape, the body is a picture or an MP4."""

    shape: list[Length] = Field(
        [], max_length=5, description="Of a tensor: (B, C, [T,] H, W), or for uint8 (B, [T,] H, W, C)."
    )
    dtype: Literal[FloatType, "uint8"] | None = Field(None, description="Of a tensor.")


class EncodeCall:
    """A RemoteCall that encodes. Its answer is the posterior's mean.

    The frames' last row and column are repeated up to a size that the VAE takes, as `halovae encode` does.
    """

    def __init__(self, vae: VAE, limits: ServerLimits, query: EncodeQuery) -> None:
        self._vae, self._limits, self._query = vae, limits, query
        self._block = query.pack(vae)
        self._has_time_axis = len(query.shape) == 5
        self.body_bytes: int | None = None
        self.extent: Extent | None = None
        self.answer_bytes = 0
        query.check_scaling(vae)
        if not query.shape and query.dtype is None:
            return
        if len(query.shape) < 4 or query.dtype is None:
            raise InputError("a tensor of pixels needs a dtype and a shape of 4 or 5 axes; a file needs neither")
        self.body_bytes = tensor_bytes(query.shape, query.dtype)
        batch, *others = query.shape
        *length, height, width = others[:-1] if query.dtype == "uint8" else others[1:]
        self._check_clips(batch, math.prod(length), height, width)

    def _check_clips(self, batch: int, length: int, height: int, width: int) -> None:
        """Notes what the request holds, and raises if that is past a limit."""
        info, traits = self._vae.info, self._vae.info.traits
        self.extent = Extent(batch * length, height, width)
        self._limits.check_frames(*self.extent)
        check_length(traits, "encoder", length)
        latent_size = traits.latent_size(padded_size(info, (height, width), self._block))
        values = batch * traits.latent_channels * traits.output_frames("encoder", length) * math.prod(latent_size)
        self.answer_bytes = values * self._vae.encoder_dtype.itemsize
        self._limits.check_answer(self.answer_bytes)

    def read(self, body: bytearray, check_wanted: CheckWanted) -> Work:
        query = self._query
        if query.dtype is not None:
            pixels = as_tensor(body, query.shape, query.dtype)
            clips = pixels if self._has_time_axis else pixels.unsqueeze(time_axis(pixels))
            return WholeCall("encoder", self._padded(clips))
        if is_mp4(body):
            return self._read_video(body, check_wanted)
        if not is_png_or_jpeg(body):
            raise InputError(
                "cannot read the body: it is not a picture or a video that the server takes; "
                "send a PNG, a JPEG, an MP4 or a MOV, or for a tensor give its shape and dtype"
            )
        picture = read_sent_picture(body, takes_alpha(self._vae.info.traits), partial(self._check_clips, 1, 1))
        self._check_clips(1, 1, *picture.shape[:2])  # it may have been turned upright
        return WholeCall("encoder", to_pixels(self._vae.info, [picture], self._block))

    def _padded(self, clips: Tensor) -> Tensor:
        assert self.extent is not None
        _, height, width = self.extent
        padded_sides = padded_size(self._vae.info, (height, width), self._block)
        if padded_sides == (height, width):
            return clips
        # Many tiny frames could grow into far more than a body may hold.
        self._limits.check_body(clips.nbytes // (height * width) * math.prod(padded_sides), "the padded body")
        for axis, side in enumerate(padded_sides, time_axis(clips) + 1):
            clips = clips.index_select(axis, torch.arange(side, device="cpu").clamp(max=clips.shape[axis] - 1))
        return clips

    def _read_video(self, body: bytearray, check_wanted: CheckWanted) -> Work:
        info, limits = self._vae.info, self._limits
        alpha = takes_alpha(info.traits)

        def check_frames(count: int, height: int, width: int) -> None:
            check_wanted()
            self._check_clips(1, count, height, width)
            samples = count * height * width * info.traits.input_channels("encoder")
            limits.check_answer(samples * SAMPLE.itemsize, "the video's frames")

        self._has_time_axis = True
        reader_limits = ReaderLimits(check_frames, math.prod(limits.max_size), limits.client_timeout)
        frames = read_sent_video(body, alpha, reader_limits)
        if len(frames) == 1:  # a still needs no caches, which only a whole call can know
            return WholeCall("encoder", to_pixels(info, [as_floats(frames[0])], self._block))
        return StreamedEncode(frames, self._block)

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        means = next(pieces)
        scaled = self._query.from_vae_space(self._vae, means if self._has_time_axis else means[:, :, 0])
        if not scaled.isfinite().all():
            raise NonFiniteError(
                f"the scaled latents overflow {dtype_name(scaled.dtype)}; check the scale and the shift"
            )
        answer = tensor_answer(iter([scaled]))
        answer.headers["X-Source-Size"] = str(self.extent)
        return answer
