"""The clip that `halovae bench` times."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from halovae.bundle.traits import PartName, Traits

_FRAMES = 33  # enough for every family's first chunks, and then for a long one
_FRAMES_ON_A_CPU = 17


@dataclass(frozen=True)
class Workload:
    traits: Traits
    latent_frames: int
    latent_size: tuple[int, int]

    @classmethod
    def of(cls, traits: Traits, device: torch.device, size: tuple[int, int] | None, frames: int | None) -> Self:
        is_gpu = device.type == "cuda"
        if size is None:
            size = (720, 1280) if is_gpu else (128, 128)
        if frames is None:
            frames = 1 if traits.time_stride is None else _FRAMES if is_gpu else _FRAMES_ON_A_CPU
        return cls(traits, traits.latent_frames(frames), traits.latent_size(size))

    @property
    def shape(self) -> tuple[int, int, int]:
        """The frames, the height and the width of its pixels."""
        rows, columns = self.latent_size
        return self.traits.pixel_frames(self.latent_frames), rows * self.traits.stride, columns * self.traits.stride

    def input(self, part: PartName, dtype: torch.dtype) -> Tensor:
        """Returns seeded noise on the CPU. Pixels lie in [-1, 1]."""
        shape = self.traits.input_shape(part, self.latent_frames, self.latent_size)
        generator = torch.Generator().manual_seed(0)
        if part == "encoder":
            return (2 * torch.rand(shape, generator=generator) - 1).to(dtype)
        return torch.randn(shape, generator=generator).to(dtype)
