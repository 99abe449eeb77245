"""A request to `/decode`, as diffusers' `remote_decode` sends it."""

import io
from collections.abc import Iterator
from enum import Enum, auto
from fractions import Fraction
from itertools import chain
from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import Field, FiniteFloat
from torch import Tensor
from torch.nn import functional

from halovae.errors import InputError
from halovae.integrations.server.calls import (
    TENSOR_TYPE,
    Answer,
    FloatType,
    Length,
    Scaling,
    as_tensor,
    tensor_answer,
    tensor_bytes,
)
from halovae.integrations.server.limits import Extent, ServerLimits
from halovae.integrations.server.work import CheckWanted, StreamedDecode, WholeCall, Work
from halovae.io.media.write_video import mp4_fragments
from halovae.io.pixels import to_frames
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import Output, frame_format
from halovae.runtime.vae import VAE

_PACK = 2  # a token of packed latents is a square block with this side


class DecodeQuery(Scaling):
    """The parameters of `/decode`. The last two are not in the protocol, but a URL may carry them."""

    shape: list[Length] = Field(
        min_length=3, max_length=5, description="(B, C, H, W), (B, C, T, H, W), or the packed (B, tokens, 4C)."
    )
    dtype: FloatType
    output_type: Literal["pil", "pt", "mp4"] = "pil"
    image_format: Literal["jpg", "png"] = Field("jpg", description="Of the picture that `pil` gives.")
    partial_postprocess: bool = Field(False, description="Makes `pt` give uint8 frames of (N, H, W, 3).")
    height: Length | None = Field(None, description="In pixels, for packed latents.")
    width: Length | None = Field(None, description="In pixels, for packed latents.")
    fps: float | None = Field(None, ge=1, le=1000, description="Of an MP4.")
    timestep: FiniteFloat | None = Field(None, description="For a decoder that takes one.")


class _Form(Enum):
    """What an answer holds."""

    PIXELS = auto()  # as `vae.decode` gives them
    BYTE_FRAMES = auto()  # (N, H, W, 3)
    FLOAT_FRAMES = auto()  # (N, 3, H, W), in [0, 1]
    PICTURE = auto()
    MP4 = auto()


def _form_of(query: DecodeQuery, accept: str) -> _Form:
    if query.output_type == "mp4":
        return _Form.MP4
    if query.output_type == "pt":
        return _Form.BYTE_FRAMES if query.partial_postprocess else _Form.PIXELS
    return _Form.FLOAT_FRAMES if TENSOR_TYPE in accept else _Form.PICTURE


class DecodeCall:
    """A RemoteCall that decodes."""

    def __init__(self, vae: VAE, limits: ServerLimits, query: DecodeQuery, accept: str, fps: Fraction) -> None:
        self._vae, self._query, self._form = vae, query, _form_of(query, accept)
        self._fps = fps if query.fps is None else Fraction(query.fps).limit_denominator(1001)
        self._output: Output = "float" if self._form in (_Form.PIXELS, _Form.FLOAT_FRAMES) else "uint8"
        self.body_bytes: int | None = tensor_bytes(query.shape, query.dtype)
        query.check_scaling(vae)

        traits, batch = vae.info.traits, query.shape[0]
        latent_frames = query.shape[2] if len(query.shape) == 5 else 1
        check_length(traits, "decoder", latent_frames)
        self._frame_count = batch * traits.pixel_frames(latent_frames)
        height, width = self._frame_size()
        self.extent: Extent | None = Extent(self._frame_count, height, width)
        limits.check_frames(self._frame_count, height, width, multiple=traits.stride * traits.pack)
        values = self._frame_count * height * width * traits.output_channels("decoder")
        value_bytes = {_Form.PIXELS: vae.dtype.itemsize, _Form.FLOAT_FRAMES: torch.float32.itemsize}.get(self._form, 1)
        self.answer_bytes = values * value_bytes
        limits.check_answer(self.answer_bytes)

        if self._form != _Form.PIXELS:
            frame_format(traits, "decoder")  # raises if the pixels are not colours
        if self._form == _Form.PICTURE and self._frame_count > 1:
            raise InputError(
                f"these latents make {self._frame_count} frames, and a picture holds one; "
                'ask for output_type="mp4" or "pt", or pass a processor'
            )
        if self._form == _Form.MP4 and 1 < batch < self._frame_count:
            raise InputError(f"these latents are a batch of {batch} clips, and an MP4 holds one; send each on its own")

    def _frame_size(self) -> tuple[int, int]:
        query, stride, pack = self._query, self._vae.info.stride, self._query.pack(self._vae)
        if len(query.shape) > 3:
            rows, columns = query.shape[-2:]
            return rows * stride * pack, columns * stride * pack
        if query.height is None or query.width is None:
            raise InputError("latents with three axes are packed, and need height and width, in pixels")
        side = stride * _PACK
        expected = [(query.height // side) * (query.width // side), self._vae.info.latent_channels * _PACK**2]
        if query.shape[1:] != expected:
            raise InputError(
                f"packed latents of {query.height}x{query.width} pixels must be (B, {expected[0]}, {expected[1]}), "
                f"found {tuple(query.shape)}"
            )
        return query.height // side * side, query.width // side * side

    def read(self, body: bytearray, check_wanted: CheckWanted) -> Work:
        query = self._query
        latents = query.to_vae_space(self._vae, self._unpacked(as_tensor(body, query.shape, query.dtype)))
        clips = latents if latents.ndim == 5 else latents.unsqueeze(2)
        if self._form == _Form.PIXELS or clips.shape[2] == 1:  # the pixels have their channels before their frames
            return WholeCall("decoder", clips, self._output, query.timestep)
        return StreamedDecode(clips, self._output, query.timestep)

    def _unpacked(self, latents: Tensor) -> Tensor:
        if latents.ndim > 3:
            return latents
        rows, columns = (side // (self._vae.info.stride * _PACK) for side in self._frame_size())
        blocks = latents.transpose(1, 2).unflatten(2, (rows, columns))
        return blocks if self._query.pack(self._vae) == _PACK else functional.pixel_shuffle(blocks, _PACK)

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        if self._form == _Form.PIXELS:
            return tensor_answer(pieces if len(self._query.shape) == 5 else (clips[:, :, 0] for clips in pieces))
        if self._form == _Form.FLOAT_FRAMES:
            clips = chain.from_iterable(pieces)
            return tensor_answer(map(self._float_frames, clips), self._frame_count)
        frames = (piece.flatten(0, 1) for piece in pieces)
        if self._form == _Form.BYTE_FRAMES:
            return tensor_answer(frames, self._frame_count)
        if self._form == _Form.PICTURE:
            return self._picture(next(frames)[0].numpy())
        fragments = mp4_fragments((piece.numpy() for piece in frames), self._fps)
        return Answer({"Content-Type": "video/mp4"}, chain([next(fragments)], fragments))

    def _float_frames(self, clip: Tensor) -> Tensor:
        return torch.from_numpy(to_frames(self._vae.info.traits, clip)).permute(0, 3, 1, 2)

    def _picture(self, frame: np.ndarray) -> Answer:
        file = io.BytesIO()
        if self._query.image_format == "png":
            media_type = "image/png"
            Image.fromarray(frame).save(file, "PNG", compress_level=1)
        else:
            media_type = "image/jpeg"
            Image.fromarray(frame).convert("RGB").save(file, "JPEG", quality=95, subsampling="4:4:4")
        return Answer({"Content-Type": media_type, "Content-Length": str(file.tell())}, iter([file.getvalue()]))
