"""What the tiny autoencoders for images and for video share. Their layers have the original's numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from halovae.bundle.traits import LatentSpace
from halovae.models.nn.autoencoder import AboveZero, Statistics
from halovae.models.nn.layers import Causal, Chain, Conv, State

_LATENT_BOUND = 3


class TinyStatistics(Statistics, frozen=True, kw_only=True):
    """A tiny network works on the diffusion model's own latents.

    ComfyUI has it take and give those of the full VAE, which are the network's / vae_scale + vae_shift.
    """

    vae_scale: AboveZero = 1.0
    vae_shift: float = 0.0
    has_vae_scale: bool = False  # whether it was stated, so that even 1 is known to fit ComfyUI's latents
    scaling_factor: AboveZero = 1.0
    shift_factor: float = 0.0

    @staticmethod
    def defaults(stated: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a value for each field, such that a pipeline's scaling undoes the model's own."""
        scale, shift = stated.get("vae_scale") or 1.0, stated.get("vae_shift") or 0.0
        own = {"vae_scale": scale, "vae_shift": shift, "has_vae_scale": stated.get("vae_scale") is not None}
        return {**own, "scaling_factor": scale, "shift_factor": shift}

    @property
    def knows_vae_scale(self) -> bool:
        """Whether the scale is stated. Weights cannot tell it: TAESD's and TAESDXL's have the same shapes."""
        return self.has_vae_scale or self.vae_scale != 1

    @property
    def space(self) -> LatentSpace:
        return LatentSpace(scale=self.scaling_factor, shift=self.shift_factor)

    def for_network(self, latents: Tensor) -> Tensor:
        return (latents - self.vae_shift) * self.vae_scale if self._rescales else latents

    def from_network(self, latents: Tensor) -> Tensor:
        return latents / self.vae_scale + self.vae_shift if self._rescales else latents

    @property
    def _rescales(self) -> bool:
        return (self.vae_scale, self.vae_shift) != (1.0, 0.0)


class SoftClamp(nn.Module):
    """Keeps latents within a range, and leaves small ones nearly as they are."""

    def forward(self, x: Tensor) -> Tensor:
        return _LATENT_BOUND * torch.tanh(x / _LATENT_BOUND)


class TinyBlock(Causal):
    """Three convolutions plus the input, with an activation after each step. The first reads `frames` frames."""

    def __init__(self, width: int, activation: Callable[[], nn.Module], frames: int = 1) -> None:
        super().__init__()
        first = Conv(width, width, filter_size=(frames, 3), time="zeros")
        second, third = (Conv(width, width, filter_size=(1, 3)) for _ in range(2))
        self.conv = Chain(first, activation(), second, activation(), third)
        self.activation = activation()

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        y, state = self.conv(x, past)
        return self.activation(x + y), state
