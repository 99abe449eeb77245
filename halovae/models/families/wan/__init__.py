"""Wan 2.1 and Qwen-Image, which share a network, and Wan 2.2, which adds patches and shortcuts around each level.

Qwen-Image 2.1 is what Wan 2.2's network does to a clip's first frame, with filters that have no time axis.
"""

import torch
from torch import Tensor

from halovae.bundle.traits import Hosts, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.families.wan.formats import RELEASED, adapt
from halovae.models.families.wan.network import WanConfig, make_decoder, make_encoder
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State
from halovae.models.nn.ops import rearrange

_ANY_LENGTH = 2**31


class Wan(Autoencoder):
    family = "wan"
    released = RELEASED

    def __init__(self, config: WanConfig) -> None:
        super().__init__(config)
        self.patch = config.patch_size or 1
        if config.in_channels % self.patch**2 or config.out_channels % self.patch**2:
            raise ValueError(
                f"the square of patch_size must divide the {config.in_channels} input channels and the "
                f"{config.out_channels} output channels, found {self.patch}"
            )
        self.traits = Traits(
            config.title,
            config.z_dim,
            stride=config.scale_factor_spatial,
            time_stride=None if config.is_image else config.scale_factor_temporal,
            half="float16",
            space=config.standardised_space(config.z_dim),
            pixel_channels=(config.in_channels // self.patch**2, config.out_channels // self.patch**2),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            stills_have_time_axis=config.is_image,
            is_for_stills=config.is_qwen_image and not config.is_image,
            hosts=Hosts(diffusers_class=config.diffusers_class),
        )
        # In float16, a long chunk there costs Wan 2.1 1.4 dB on 5 latent frames and 0.3 on 21. Wan 2.2 loses more.
        self.second_alone_below = _ANY_LENGTH if config.is_residual else 21
        self.encoder = make_encoder(config)
        self.decoder = make_decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dx dy) t h w", dy=self.patch, dx=self.patch)
        return super().encode_chunk(patches, past)

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches, state = super().decode_chunk(latents, past)
        pixels = rearrange(patches, "b (c dx dy) t h w -> b c t (h dy) (w dx)", dy=self.patch, dx=self.patch)
        return torch.clamp(pixels, -1.0, 1.0), state

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        # Each check takes diffusers' name or the original one.
        part = checkpoint.main_part
        has_filter = any(f"{part}.{name}.weight" in checkpoint.tensors for name in ("conv_in", "conv1"))
        return has_filter and checkpoint.has(rf"{part}\.(mid_block\.attentions\.0|middle\.1)\.norm\.gamma")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[WanConfig], Checkpoint]:
        return adapt(checkpoint)
