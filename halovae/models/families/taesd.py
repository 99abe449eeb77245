"""The tiny image autoencoders, TAESD and its kin, which diffusers calls AutoencoderTiny. They have no variance."""

import re
from functools import partial
from typing import Any

from torch import Tensor, nn

from halovae.bundle.traits import FullVAE, Hosts, LatentSpace, Traits
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure, mirrored
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import Chain, Conv, GroupNorm, NearestUp, State
from halovae.models.nn.tiny import Release, SoftClamp, TinyBlock, TinyStatistics, release_named

_conv = partial(Conv, filter_size=(1, 3))
_POOL_GROWTH = 4  # of the width, and also the groups of the norm
_KEYS = ConfigKeys(
    required={"act_fn": ("relu",), "upsample_fn": ("nearest",), "upsampling_scaling_factor": (2,)},
    harmless=(
        *("encoder_block_out_channels", "decoder_block_out_channels", "block_out_channels"),
        *("latent_magnitude", "latent_shift", "force_upcast"),
    ),
)
_COUNTERPARTS = {
    "in_channels": "out_channels",
    "encoder_width": "decoder_width",
    "num_encoder_blocks": "num_decoder_blocks",
}
# From diffusers' numbers, among which the decoder's clamp does not count, to the original's.
_ORIGINAL_NAMES = (
    (r"^encoder\.layers\.", "encoder."),
    (r"^decoder\.layers\.(\d+)\.", lambda match: f"decoder.{int(match[1]) + 1}."),
)
_full = partial(FullVAE, families=("autoencoder-kl",))
_RELEASES = {
    "sd1.5": Release(("taesd",), 4, _full(title="SD 1.5", space=LatentSpace(0.18215))),
    "sdxl": Release(("taesdxl",), 4, _full(title="SDXL", space=LatentSpace(0.13025))),
    "sd3": Release(("taesd3",), 16, _full(title="SD3", space=LatentSpace(1.5305, 0.0609))),
    "flux.1": Release(("taef1",), 16, _full(title="FLUX.1", space=LatentSpace(0.3611, 0.1159))),
    "flux.2": Release(("taef2",), 32, _full(title="FLUX.2", pack=2, hosts=Hosts(comfy_normalises=True))),
}


class TAESDConfig(TinyStatistics, frozen=True):
    in_channels: int
    out_channels: int
    latent_channels: int
    encoder_width: int
    decoder_width: int
    num_encoder_blocks: tuple[int, ...]  # in each level, in the order of the data
    num_decoder_blocks: tuple[int, ...]
    has_pools: bool = False  # TAEF2's blocks at the latents' size have one more branch


class PoolingBlock(TinyBlock):
    """First adds a branch whose norm sees the whole frame."""

    def __init__(self, width: int) -> None:
        super().__init__(width, nn.ReLU)
        wide, pointwise = _POOL_GROWTH * width, partial(Conv, filter_size=(1, 1), bias=False)
        norm = GroupNorm(_POOL_GROWTH, wide, eps=1e-5)
        self.pool = Chain(pointwise(width, wide), norm, nn.ReLU(), pointwise(wide, width))

    def forward(self, x: Tensor, past: State = None) -> tuple[Tensor, State]:
        pooled, _ = self.pool(x)
        return super().forward(x + pooled, past)


def _blocks(width: int, count: int, has_pools: bool) -> list[nn.Module]:
    return [PoolingBlock(width) if has_pools else TinyBlock(width, nn.ReLU) for _ in range(count)]


def _encoder(config: TAESDConfig) -> Chain:
    width, last_level = config.encoder_width, len(config.num_encoder_blocks) - 1
    layers: list[nn.Module] = [_conv(config.in_channels, width)]
    for level, count in enumerate(config.num_encoder_blocks):
        if level > 0:
            layers.append(_conv(width, width, stride=(1, 2), bias=False, pad_all_sides=True))
        layers += _blocks(width, count, config.has_pools and level == last_level)
    return Chain(*layers, _conv(width, config.latent_channels))


def _decoder(config: TAESDConfig) -> Chain:
    """Its layers have the original's numbers, in which an upsampling and its convolution count as two."""
    width = config.decoder_width
    layers: list[nn.Module] = [SoftClamp(), _conv(config.latent_channels, width), nn.ReLU()]
    for level, count in enumerate(config.num_decoder_blocks):
        if level > 0:
            layers += [nn.Identity(), NearestUp(width, width, bias=False)]
        layers += _blocks(width, count, config.has_pools and level == 0)
    return Chain(*layers, _conv(width, config.out_channels))


class TAESD(Autoencoder):
    family = "taesd"
    released = {"TAESD": 4, "TAESDXL": 4, "TAESD3": 16, "TAEF1": 16, "TAEF2": 32}

    def __init__(self, config: TAESDConfig) -> None:
        super().__init__(config)
        if len(config.num_encoder_blocks) != len(config.num_decoder_blocks):
            raise ValueError("the encoder and the decoder must have the same number of levels")
        space, full_vae = config.spaces(_RELEASES, config.latent_channels)
        self.traits = Traits(
            "TAEF2" if config.has_pools else "TAESD",
            config.latent_channels,
            stride=2 ** (len(config.num_decoder_blocks) - 1),
            time_stride=None,
            half="float16",
            space=space,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            has_variance=False,
            hosts=Hosts(diffusers_class="AutoencoderTiny", comfy_scale_is_known=config.knows_vae_scale),
            full_vae=full_vae,
        )
        self.encoder = _encoder(config)
        self.decoder = _decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        latents, _ = super().encode_chunk((pixels + 1) / 2)
        return self.config.from_network(latents), None

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        colours, _ = super().decode_chunk(self.config.for_network(latents))
        return 2 * colours - 1, None

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        checkpoint = checkpoint.renamed(_ORIGINAL_NAMES)
        first_block = "decoder.3" if checkpoint.main_part == "decoder" else "encoder.1"
        weight = checkpoint.tensors.get(f"{first_block}.conv.0.weight")
        # TAEHV's reads two frames, so it has twice the inputs.
        return weight is not None and weight.ndim == 4 and weight.shape[0] == weight.shape[1]

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[TAESDConfig], Checkpoint]:
        checkpoint = checkpoint.renamed(_ORIGINAL_NAMES)
        measured = _measure(checkpoint)
        placeholders = mirrored(measured, _COUNTERPARTS)
        defaults = placeholders | TinyStatistics.defaults(_KEYS.stated(checkpoint))
        named = release_named(checkpoint, _RELEASES, measured["latent_channels"])
        unused, defaults["full_vae"] = tuple(defaults), "flux.2" if measured["has_pools"] else named
        settings = configure(checkpoint, TAESDConfig, _KEYS, measured=measured, defaults=defaults, unused=unused)
        upsamplers = [key for key in checkpoint.tensors if _is_upsampler(checkpoint, key)]
        rules = [(f"^{key}$", key.replace(".weight", ".conv.weight")) for key in upsamplers]
        return settings, checkpoint.renamed(rules)


def _is_upsampler(checkpoint: Checkpoint, key: str) -> bool:
    """Tells an upsampler's weight: of the decoder's own convolutions, only those have no bias."""
    is_own = re.fullmatch(r"decoder\.\d+\.weight", key) is not None
    return is_own and key.replace("weight", "bias") not in checkpoint.tensors


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {"has_pools": checkpoint.has(r"\w+\.\d+\.pool\.")}
    if "encoder" in checkpoint.parts:
        measured |= {
            "in_channels": checkpoint.size("encoder.0.weight", axis=1),
            "encoder_width": checkpoint.size("encoder.0.weight"),
            "latent_channels": checkpoint.size(f"encoder.{checkpoint.numbers('encoder')[-1]}.weight"),
            "num_encoder_blocks": _blocks_by_level(checkpoint, "encoder"),
        }
    if "decoder" in checkpoint.parts:
        measured |= {
            "latent_channels": checkpoint.size("decoder.1.weight", axis=1),
            "decoder_width": checkpoint.size("decoder.1.weight"),
            "out_channels": checkpoint.size(f"decoder.{checkpoint.numbers('decoder')[-1]}.weight"),
            "num_decoder_blocks": _blocks_by_level(checkpoint, "decoder"),
        }
    return measured


def _blocks_by_level(checkpoint: Checkpoint, part: str) -> tuple[int, ...]:
    """Counts each level's blocks. A level starts with a plain convolution, and one more ends the part."""
    counts: list[int] = []
    for number in checkpoint.numbers(part)[:-1]:
        if f"{part}.{number}.weight" in checkpoint.tensors or not counts:
            counts.append(0)
        else:
            counts[-1] += 1
    return tuple(counts)
