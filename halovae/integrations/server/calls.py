"""Requests to `/decode` and `/encode`, as diffusers' `remote_decode` and `remote_encode` send them."""

import io
import json
import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from enum import Enum, auto
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor
from torch.nn import functional

from halovae.bundle.dtypes import dtype_name
from halovae.errors import InputError, NonFiniteError
from halovae.integrations.server.limits import ServerLimits
from halovae.io.media.read_pictures import read_sent_picture
from halovae.io.media.write_video import mp4_fragments
from halovae.io.pixels import takes_alpha, to_frames
from halovae.runtime.inputs import check_length
from halovae.runtime.tensors import Output, frame_format
from halovae.runtime.vae import VAE

_TENSOR_TYPE = "tensor/binary"
_PACK = 2  # a token of packed latents is a square block with this side


class Answer(NamedTuple):
    headers: dict[str, str]
    body: Iterator[bytes | memoryview]


def _tensor_answer(pieces: Iterator[Tensor], length: int | None = None) -> Answer:
    """Sends pieces end to end along the first axis, which has this `length`. With None, there is only one."""
    first = next(pieces)
    shape = [length or len(first), *first.shape[1:]]
    headers = {
        "Content-Type": _TENSOR_TYPE,
        "Content-Length": str(math.prod(shape) * first.itemsize),
        "shape": json.dumps(shape),
        "dtype": dtype_name(first.dtype),
    }
    return Answer(headers, map(bytes_of, chain([first], pieces)))


def bytes_of(tensor: Tensor) -> memoryview:
    """Returns the tensor's own memory if it is dense, and otherwise a copy's."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


# Query parameters

_Length: TypeAlias = Annotated[int, Field(gt=0, lt=2**31)]
_FloatType: TypeAlias = Literal["float16", "bfloat16", "float32"]


class _Scaling(BaseModel):
    """The parameters that say how latents are scaled. With none of them, latents are in the VAE's own space."""

    scaling_factor: Annotated[FiniteFloat, Field(gt=0)] | None = None
    shift_factor: FiniteFloat | None = None
    do_scaling: bool = False

    @property
    def uses_the_vaes_own(self) -> bool:
        return self.do_scaling and self.scaling_factor is None

    def check_scaling(self, vae: VAE) -> None:
        if not self.uses_the_vaes_own:
            return
        space = vae.info.traits.space
        if space is None:
            raise InputError("this VAE's checkpoint did not state its latent scale; pass scaling_factor")
        if self.shift_factor is not None and not math.isclose(self.shift_factor, space.shift, abs_tol=1e-6):
            raise InputError(f"this VAE's own shift is {space.shift:g}; for another, pass scaling_factor too")

    def to_vae_space(self, vae: VAE, latents: Tensor) -> Tensor:
        if self.uses_the_vaes_own:
            return vae.from_diffusion(latents.float())
        return latents.float() / (self.scaling_factor or 1) + (self.shift_factor or 0)

    def from_vae_space(self, vae: VAE, latents: Tensor) -> Tensor:
        if self.uses_the_vaes_own:
            return vae.to_diffusion(latents)
        return ((latents.float() - (self.shift_factor or 0)) * (self.scaling_factor or 1)).to(latents.dtype)


class DecodeQuery(_Scaling):
    """The parameters of `/decode`."""

    shape: Annotated[list[_Length], Field(min_length=3, max_length=5)]
    dtype: _FloatType
    output_type: Literal["pil", "pt", "mp4"] = "pil"
    image_format: Literal["jpg", "png"] = "jpg"
    partial_postprocess: bool = False
    height: _Length | None = None  # in pixels, for packed latents
    width: _Length | None = None
    fps: Annotated[float, Field(ge=1, le=1000)] | None = None  # not in the protocol, but a URL may carry it
    timestep: FiniteFloat | None = None  # likewise


class EncodeQuery(_Scaling):
    """The parameters of `/encode`. With no shape, the body is a picture."""

    shape: Annotated[list[_Length], Field(max_length=5)] = []
    dtype: _FloatType | Literal["uint8"] | None = None


def _tensor_bytes(shape: list[int], dtype: str) -> int:
    return math.prod(shape) * int(getattr(torch, dtype).itemsize)


def _as_tensor(body: bytearray, shape: list[int], dtype: str) -> Tensor:
    return torch.frombuffer(body, dtype=getattr(torch, dtype)).view(shape)


# The two requests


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
    return _Form.FLOAT_FRAMES if _TENSOR_TYPE in accept else _Form.PICTURE


class DecodeCall:
    """A request to `/decode`. Making one checks its headers. Only `compute` runs on the VAE's thread."""

    def __init__(self, vae: VAE, limits: ServerLimits, query: DecodeQuery, accept: str, fps: Fraction) -> None:
        self._vae, self._query, self._form = vae, query, _form_of(query, accept)
        self._fps = fps if query.fps is None else Fraction(query.fps).limit_denominator(1001)
        self._output: Output = "float" if self._form in (_Form.PIXELS, _Form.FLOAT_FRAMES) else "uint8"
        self.body_bytes = _tensor_bytes(query.shape, query.dtype)
        query.check_scaling(vae)

        traits, batch = vae.info.traits, query.shape[0]
        latent_frames = query.shape[2] if len(query.shape) == 5 else 1
        check_length(traits, "decoder", latent_frames)
        self._frame_count = batch * traits.pixel_frames(latent_frames)
        height, width = self._frame_size()
        limits.check_frames(self._frame_count, height, width)
        values = self._frame_count * height * width * traits.output_channels("decoder")
        value_bytes = {_Form.PIXELS: vae.dtype.itemsize, _Form.FLOAT_FRAMES: torch.float32.itemsize}.get(self._form, 1)
        limits.check_answer(values * value_bytes)

        if self._form != _Form.PIXELS:
            frame_format(traits, "decoder")  # raises if the pixels are not colours
        if self._form == _Form.PICTURE and self._frame_count > 1:
            raise InputError(
                f"these latents make {self._frame_count} frames, and a picture holds one; "
                'ask for output_type="mp4" or "pt", or pass a processor'
            )
        if self._form == _Form.MP4 and 1 < batch < self._frame_count:
            raise InputError(f"these latents are a batch of {batch} clips, and an MP4 holds one; send each on its own")

    @property
    def _own_pack(self) -> int:
        """The side of the blocks that `from_diffusion` will unpack."""
        return self._vae.info.traits.pack if self._query.uses_the_vaes_own else 1

    def _frame_size(self) -> tuple[int, int]:
        query, stride = self._query, self._vae.info.stride
        if len(query.shape) > 3:
            rows, columns = query.shape[-2:]
            return rows * stride * self._own_pack, columns * stride * self._own_pack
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

    def read(self, body: bytearray) -> Tensor:
        latents = _as_tensor(body, self._query.shape, self._query.dtype)
        if latents.ndim > 3:
            return latents
        rows, columns = (side // (self._vae.info.stride * _PACK) for side in self._frame_size())
        blocks = latents.transpose(1, 2).unflatten(2, (rows, columns))
        return blocks if self._own_pack == _PACK else functional.pixel_shuffle(blocks, _PACK)

    def compute(self, x: Tensor, check_wanted: Callable[[], None]) -> Generator[Tensor, None, None]:
        """Yields the result on the host, in pieces. `check_wanted()` raises once the client has gone."""
        latents = self._query.to_vae_space(self._vae, x)
        options: dict[str, Any] = {"device": "cpu", "output": self._output, "timestep": self._query.timestep}
        if self._form != _Form.PIXELS and latents.ndim == 4:
            latents = latents.unsqueeze(2)
        if self._form == _Form.PIXELS or latents.shape[2] == 1:  # the pixels have their channels before their frames
            yield self._vae.decode(latents, progress=lambda *_: check_wanted(), **options)
            return
        for clip in latents.split(1):
            with closing(self._vae.decode_stream([clip], **options)) as stream:
                yield from stream

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        """Returns the answer once its first piece has come, so that an early error can have a status of its own."""
        if self._form == _Form.PIXELS:
            return _tensor_answer(pieces)
        if self._form == _Form.FLOAT_FRAMES:
            clips = chain.from_iterable(pieces)
            return _tensor_answer(map(self._float_frames, clips), self._frame_count)
        frames = (piece.flatten(0, 1) for piece in pieces)
        if self._form == _Form.BYTE_FRAMES:
            return _tensor_answer(frames, self._frame_count)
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


class EncodeCall:
    """A request to `/encode`. The answer is the posterior's mean, so the same request always gets the same one."""

    def __init__(self, vae: VAE, limits: ServerLimits, query: EncodeQuery) -> None:
        self._vae, self._limits, self._query = vae, limits, query
        self.body_bytes: int | None = None  # a picture's are not known beforehand
        query.check_scaling(vae)
        if not query.shape and query.dtype is None:
            return
        if len(query.shape) < 4 or query.dtype is None:
            raise InputError("a tensor of pixels needs a dtype and a shape of 4 or 5 axes; a picture needs neither")
        self.body_bytes = _tensor_bytes(query.shape, query.dtype)
        batch, *others = query.shape
        *length, height, width = others[:-1] if query.dtype == "uint8" else others[1:]
        limits.check_frames(batch * math.prod(length), height, width)

    def read(self, body: bytearray) -> Tensor:
        if self._query.dtype is not None:
            return _as_tensor(body, self._query.shape, self._query.dtype)
        check_size = partial(self._limits.check_frames, 1)
        return torch.from_numpy(read_sent_picture(body, takes_alpha(self._vae.info.traits), check_size))[None]

    def compute(self, x: Tensor, check_wanted: Callable[[], None]) -> Generator[Tensor, None, None]:
        latents = self._vae.encode(x, progress=lambda *_: check_wanted()).mean
        scaled = self._query.from_vae_space(self._vae, latents).cpu()
        if not scaled.isfinite().all():
            raise NonFiniteError(
                f"the scaled latents overflow {dtype_name(scaled.dtype)}; check the scale and the shift"
            )
        yield scaled

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        return _tensor_answer(pieces)


RemoteCall: TypeAlias = DecodeCall | EncodeCall
