"""The query parameters of the remote VAE protocol, as diffusers' `remote_decode` and `remote_encode` send them."""

import math
from typing import Annotated, Literal, TypeAlias

import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor

from halovae.errors import InputError
from halovae.runtime.vae import VAE

_Length: TypeAlias = Annotated[int, Field(gt=0, lt=2**31)]
_FloatType: TypeAlias = Literal["float16", "bfloat16", "float32"]


class _Scaling(BaseModel):
    """With none of these, latents are in the VAE's own space."""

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
    """With no shape, the body is a picture."""

    shape: Annotated[list[_Length], Field(max_length=5)] = []
    dtype: _FloatType | Literal["uint8"] | None = None


def tensor_bytes(shape: list[int], dtype: str) -> int:
    return math.prod(shape) * int(getattr(torch, dtype).itemsize)


def as_tensor(body: bytearray, shape: list[int], dtype: str) -> Tensor:
    return torch.frombuffer(body, dtype=getattr(torch, dtype)).view(shape)
