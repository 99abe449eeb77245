"""SeedVR2: the latent-diffusion VAE with causal 3D convolutions, whose history starts as copies of the first frame."""

from functools import partial

from halovae.bundle.traits import Hosts, Positive, Traits
from halovae.models.checkpoints.checkpoint import OLD_ATTENTION_NAMES, Checkpoint
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Statistics
from halovae.models.nn.blocks import Style, ldm_decoder, ldm_encoder
from halovae.models.nn.layers import Conv, GroupNorm, ShuffleUp

# These are the keys of the official config.
_KEYS = ConfigKeys(
    aliases={"norm_num_groups": "groups", "block_out_channels": "channels", "shifting_factor": "shift_factor"},
    required={"act_fn": ("silu", "swish")},
    expected={
        "down_block_types": ("DownEncoderBlock3D",),
        "up_block_types": ("UpDecoderBlock3D",),
        "spatial_downsample_factor": (8,),
        "temporal_downsample_factor": (4,),
        "temporal_scale_num": (2,),
        "use_quant_conv": (False,),
        "use_post_quant_conv": (False,),
    },
    harmless=("inflation_mode", "slicing_sample_min_size"),
)


class SeedVR2Config(Statistics, frozen=True):
    channels: tuple[int, int, int, int] = (128, 256, 512, 512)
    groups: Positive = 32
    latent_channels: int = 16
    in_channels: int = 3
    out_channels: int = 3
    layers_per_block: int = 2
    scaling_factor: AboveZero | None = 0.9152
    shift_factor: float | None = None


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
        super().__init__(config)
        self.traits = Traits(
            "SeedVR2",
            config.latent_channels,
            stride=8,
            time_stride=4,
            half="float16",
            space=config.scaled_space(config.latent_channels, config.scaling_factor, config.shift_factor),
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            hosts=Hosts(comfy_normalises=True, comfy_folds_time=True, seedvr=True),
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
        if checkpoint.main_part == "decoder":
            return checkpoint.has(r"decoder\.up_blocks\.0\.upsamplers\.0\.upscale_conv\.")
        is_3d = checkpoint.has_tensor("encoder.conv_in.weight", ndim=5)
        return is_3d and checkpoint.has(r"encoder\.mid_block\.attentions\.0\.group_norm\.")

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[SeedVR2Config], Checkpoint]:
        measured = checkpoint.ldm_sizes(widths_key="channels")
        placeholders = mirrored(measured, {"in_channels": "out_channels"})
        settings = configure(
            checkpoint, SeedVR2Config, _KEYS, measured=measured, defaults=placeholders, unused=placeholders
        )
        return settings, with_separate_projections(checkpoint.renamed(OLD_ATTENTION_NAMES))
