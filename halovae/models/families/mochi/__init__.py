"""Mochi 1: a causal VAE whose encoder attends along time at each pixel."""

import math

from halovae.bundle.traits import Hosts, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.families.mochi.formats import adapt, has_diffusers_names, has_original_names
from halovae.models.families.mochi.network import FEATURES, MochiConfig, make_decoder, make_encoder
from halovae.models.nn.autoencoder import Autoencoder


class Mochi(Autoencoder):
    family = "mochi"
    released = {"Mochi 1": 12}

    def __init__(self, config: MochiConfig) -> None:
        super().__init__(config)
        if config.in_channels % FEATURES:
            raise ValueError(f"the encoder must read {FEATURES} features of each colour, found {config.in_channels}")
        self.traits = Traits(
            "Mochi",
            config.latent_channels,
            stride=2 ** len(config.temporal_expansions),
            time_stride=math.prod(config.temporal_expansions),
            half="float16",
            space=config.scaled_space(config.latent_channels, config.scaling_factor, shift=None),
            pixel_channels=(config.in_channels // FEATURES, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            max_latent_frames=config.max_latent_frames,
            growing_parts=("encoder",),
            hosts=Hosts(diffusers_class="AutoencoderKLMochi", comfy_lacks_causal_mask=True),
        )
        self.encoder = make_encoder(config)
        self.decoder = make_decoder(config)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return has_diffusers_names(checkpoint) or has_original_names(checkpoint)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[MochiConfig], Checkpoint]:
        return adapt(checkpoint)
