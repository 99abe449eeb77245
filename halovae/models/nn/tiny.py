"""What the tiny autoencoders for images and for video share. Their layers have the original's numbers."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from halovae.bundle.traits import FullVAE, LatentSpace
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.readers import DIFFUSERS_STEM
from halovae.models.nn.autoencoder import AboveZero, Statistics
from halovae.models.nn.layers import Causal, Chain, Conv, State

_LATENT_BOUND = 3
_NAME_ENDINGS = re.compile(r"([_.-](encoder|decoder|super|wide|fp16|fp32|bf16))+$")


class Release(NamedTuple):
    """The released weights for one full VAE."""

    names: tuple[str, ...]  # of their files
    latent_channels: int
    full_vae: FullVAE


def released_name(checkpoint: Checkpoint) -> str:
    """Returns what a checkpoint is called, such as "taesdxl" for taesdxl_decoder.pth.

    Weights for different VAEs have the same shapes, and their authors tell them apart by these names.
    """
    if not checkpoint.files:
        return ""
    file = checkpoint.files[0]
    name = file.stem
    if name.startswith(DIFFUSERS_STEM):
        name = (checkpoint.hub_id or str(file.absolute().parent)).rpartition("/")[2]
    return _NAME_ENDINGS.sub("", name.lower())


def release_named(checkpoint: Checkpoint, releases: Mapping[str, Release], latent_channels: int) -> str | None:
    """Returns the key of the release that has the checkpoint's name and channels, if there is one."""
    name = released_name(checkpoint)
    fitting = (key for key, each in releases.items() if name in each.names and each.latent_channels == latent_channels)
    return next(fitting, None)


class TinyStatistics(Statistics, frozen=True, kw_only=True):
    """A tiny network works on the diffusion model's own latents.

    ComfyUI has it take and give those of the full VAE, which are the network's / vae_scale + vae_shift.
    `latents_mean` and `latents_std` are the full VAE's.
    """

    full_vae: str | None = None  # a key of the family's releases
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

    def spaces(self, releases: Mapping[str, Release], latent_channels: int) -> tuple[LatentSpace, FullVAE]:
        """Returns the model's own space, and what is known of its full VAE."""
        full = self._released(releases)
        shares_vae_space = full.shares_vae_space or (self.knows_vae_scale and not full.hosts.comfy_normalises)
        own = LatentSpace(scale=self.scaling_factor, shift=self.shift_factor)
        if own == LatentSpace() and self._rescales:  # diffusers' configs state the bare network's scale, which is 1
            own = LatentSpace(scale=self.vae_scale, shift=self.vae_shift)

        statistics = full.space
        if self.latents_mean or self.latents_std:
            channels = latent_channels * full.pack**2
            statistics = self.standardised_space(channels)
            if statistics is None:
                raise ValueError(
                    f"latents_mean and latents_std are the full VAE's, and must have {channels} values each"
                )
            statistics = replace(statistics, pack=full.pack)
        if shares_vae_space and own != LatentSpace():
            statistics = own
        elif shares_vae_space:
            own = statistics or own
        return own, replace(full, space=statistics, shares_vae_space=shares_vae_space)

    def _released(self, releases: Mapping[str, Release]) -> FullVAE:
        if self.full_vae is None:
            families = {family for release in releases.values() for family in release.full_vae.families}
            return FullVAE(families=tuple(sorted(families)))
        if self.full_vae not in releases:
            raise ValueError(f"full_vae must be one of {', '.join(releases)}, found {self.full_vae!r}")
        return releases[self.full_vae].full_vae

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
