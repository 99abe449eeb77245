"""SeedVR2: the latent-diffusion VAE with causal 3D convolutions, whose history starts as copies of the first frame."""

from dataclasses import replace
from functools import partial

from msgspec import Struct

from halovae.bundle.traits import LatentSpace, Positive, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.key_names import OLD_ATTENTION_NAMES
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Conv, GroupNorm, ShuffleUp


class SeedVR2Config(Struct, frozen=True):
    channels: tuple[int, int, int, int] = (128, 256, 512, 512)
    groups: Positive = 32
    latent_channels: int = 16
    in_channels: int = 3
    out_channels: int = 3
    layers_per_block: int = 2
    scaling_factor: float = 0.9152


def _downsampler(level: int, width: int) -> Conv:
    """Returns a convolution that halves space, and after the first level halves time too."""
    if level == 0:
        return Conv(width, width, filter_size=(1, 3), stride=(1, 2))
    return Conv(width, width, filter_size=(3, 3), stride=(2, 2))


def _upsampler(level: int, width: int) -> ShuffleUp:
    """Returns a layer that doubles space, and in the first two levels doubles time too."""
    return ShuffleUp(width, rate=2 if level < 2 else 1)


class SeedVR2(Autoencoder):
    family = "seedvr2"
    released = {"SeedVR2": 16}

    def __init__(self, config: SeedVR2Config) -> None:
        super().__init__()
        self.config = config
        self.traits = Traits(
            "SeedVR2",
            config.latent_channels,
            stride=8,
            time_stride=4,
            half="float16",
            space=LatentSpace(scale=config.scaling_factor),
            pixel_channels=(config.in_channels, config.out_channels),
        )
        style = Style(conv=Conv, norm=partial(GroupNorm, config.groups))
        self.encoder = ldm_encoder(
            style,
            inputs=config.in_channels,
            outputs=2 * config.latent_channels,
            widths=config.channels,
            depth=config.layers_per_block,
            downsampler=_downsampler,
        )
        self.decoder = ldm_decoder(
            style,
            inputs=config.latent_channels,
            outputs=config.out_channels,
            widths=config.channels,
            depth=config.layers_per_block,
            upsampler=_upsampler,
        )

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.has(r"decoder\.up_blocks\.0\.upsamplers\.0\.upscale_conv\.")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[SeedVR2Config, Checkpoint]:
        if "norm_num_groups" in checkpoint.config:  # the official config's name for it
            groups = checkpoint.config["norm_num_groups"]
            checkpoint = replace(checkpoint, config={"groups": groups, **checkpoint.config})
        config = checkpoint.configure(
            SeedVR2Config,
            defaults={},
            channels=checkpoint.widths("encoder.down_blocks"),
            latent_channels=checkpoint.size("decoder.conv_in.weight", axis=1),
            in_channels=checkpoint.size("encoder.conv_in.weight", axis=1),
            out_channels=checkpoint.size("decoder.conv_out.weight"),
            layers_per_block=checkpoint.count("encoder.down_blocks.0.resnets"),
        )
        return config, checkpoint.renamed(OLD_ATTENTION_NAMES)
