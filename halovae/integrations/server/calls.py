"""What the requests to `/decode` and `/encode` share: tensors as bytes, and the scaling of latents."""

import json
import math
from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Literal, NamedTuple, Protocol, TypeAlias

import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.errors import InputError
from halovae.integrations.server.limits import Extent
from halovae.integrations.server.work import CheckWanted, Work
from halovae.runtime.vae import VAE

TENSOR_TYPE = "tensor/binary"

Length: TypeAlias = Annotated[int, Field(gt=0, lt=2**31)]
FloatType: TypeAlias = Literal["float16", "bfloat16", "float32"]


class Answer(NamedTuple):
    headers: dict[str, str]
    body: Iterator[bytes | memoryview]


class RemoteCall(Protocol):
    """A request as diffusers' client sends it. Making one checks its headers. Its methods run on its own thread."""

    body_bytes: int | None  # None if only the body can tell
    extent: Extent | None  # likewise
    answer_bytes: int  # before any compression; it is known once the extent is

    def read(self, body: bytearray, check_wanted: CheckWanted) -> Work: ...

    def answer(self, pieces: Iterator[Tensor]) -> Answer:
        """Returns the answer once its first piece has come, so that an early error can have a status of its own."""


def tensor_answer(pieces: Iterator[Tensor], length: int | None = None) -> Answer:
    """Sends pieces end to end along the first axis, which has this `length`. With None, there is only one."""
    first = next(pieces)
    shape = [length or len(first), *first.shape[1:]]
    headers = {
        "Content-Type": TENSOR_TYPE,
        "Content-Length": str(math.prod(shape) * first.itemsize),
        "shape": json.dumps(shape),
        "dtype": dtype_name(first.dtype),
    }
    return Answer(headers, map(bytes_of, chain([first], pieces)))


def bytes_of(tensor: Tensor) -> memoryview:
    """Returns the tensor's own memory if it is dense, and otherwise a copy's."""
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data


def tensor_bytes(shape: list[int], dtype: str) -> int:
    return math.prod(shape) * int(getattr(torch, dtype).itemsize)


def as_tensor(body: bytearray, shape: list[int], dtype: str) -> Tensor:
    return torch.frombuffer(body, dtype=getattr(torch, dtype)).view(shape)


class Scaling(BaseModel):
    """The parameters that say how latents are scaled. With none of them, latents are in the VAE's own space."""

    scaling_factor: FiniteFloat | None = Field(None, gt=0, description="Latents are (the VAE's own - shift) x this.")
    shift_factor: FiniteFloat | None = Field(None, description="That shift.")
    do_scaling: bool = Field(False, description="With no `scaling_factor`, latents are the diffusion model's.")

    @property
    def uses_the_vaes_own(self) -> bool:
        return self.do_scaling and self.scaling_factor is None

    def pack(self, vae: VAE) -> int:
        """Returns the side of the blocks that the scaling moves into channels."""
        return vae.info.traits.pack if self.uses_the_vaes_own else 1

    def check_scaling(self, vae: VAE) -> None:
        if not self.uses_the_vaes_own:
            return
        space = vae.info.traits.space
        if space is None:
            raise InputError("this VAE's checkpoint did not state its latent scale; pass scaling_factor")
        if self.shift_factor is not None and not math.isclose(self.shift_factor, space.shift, abs_tol=1e-6):
            raise InputError(f"this VAE's own shift is {space.shift:g}; for another, pass scaling_factor too")

    def _is_for_diffusion(self, vae: VAE) -> bool:
        """A client that states the full VAE's scale has the diffusion model's latents, which a tiny one takes."""
        full = vae.info.traits.full_vae
        is_previewed = full is not None and not full.shares_vae_space and self.scaling_factor is not None
        return self.uses_the_vaes_own or is_previewed

    def to_vae_space(self, vae: VAE, latents: Tensor) -> Tensor:
        if self._is_for_diffusion(vae):
            return vae.from_diffusion(latents.float())
        return latents.float() / (self.scaling_factor or 1) + (self.shift_factor or 0)

    def from_vae_space(self, vae: VAE, latents: Tensor) -> Tensor:
        if self._is_for_diffusion(vae):
            return vae.to_diffusion(latents)
        return ((latents.float() - (self.shift_factor or 0)) * (self.scaling_factor or 1)).to(latents.dtype)
