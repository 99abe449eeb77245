"""The released architectures: each one's config, as halovae's model and as diffusers' module."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from halovae.models.families.autoencoder_kl import AutoencoderKL, KLConfig
from halovae.models.families.cogvideox import CogVideoX, CogVideoXConfig
from halovae.models.families.hunyuan_video import HunyuanVideo, HunyuanVideoConfig
from halovae.models.families.hunyuan_video15 import HunyuanVideo15, HunyuanVideo15Config
from halovae.models.families.ltx import LTX, LTXConfig
from halovae.models.families.minimax_h3 import H3Config, MiniMaxH3
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config
from halovae.models.families.taehv import TAEHV, TAEHVConfig
from halovae.models.families.taesd import TAESD, TAESDConfig
from halovae.models.families.wan import Wan, WanConfig
from halovae.models.nn.autoencoder import Autoencoder

_WAN_2_1 = WanConfig(
    encoder_widths=(96, 192, 384, 384),
    decoder_widths=(384, 384, 192, 96),
    z_dim=16,
    num_res_blocks=2,
    temperal_downsample=(False, True, True),
    in_channels=3,
    out_channels=3,
    is_residual=False,
    patch_size=None,
    scale_factor_spatial=8,
    scale_factor_temporal=4,
)
_WAN_2_2 = WanConfig(
    encoder_widths=(160, 320, 640, 640),
    decoder_widths=(1024, 1024, 512, 256),
    z_dim=48,
    num_res_blocks=2,
    temperal_downsample=(False, True, True),
    in_channels=12,
    out_channels=12,
    is_residual=True,
    patch_size=2,
    scale_factor_spatial=16,
    scale_factor_temporal=4,
)
FLUX = KLConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=16,
    block_out_channels=(128, 256, 512, 512),
    decoder_block_out_channels=(128, 256, 512, 512),
    layers_per_block=2,
    use_quant_conv=False,
    use_post_quant_conv=False,
    mid_block_add_attention=True,
)
_H3 = H3Config(
    in_channels=3,
    out_channels=3,
    latent_channels=24,
    block_out_channels=(128, 256, 256, 512, 512, 1024),
    layers_per_block=2,
    decoder_num_layers=36,
    decoder_width=2048,
    decoder_ffn_width=8192,
    decoder_num_register_tokens=4,
    spatial_downsample_factors=(2, 2, 2, 2, 1, 1),
    temporal_downsample_factors=(1, 2, 2, 1, 1, 1),
)
_LTX_2_3 = LTXConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=128,
    encoder_widths=(128, 256, 512, 1024, 1024),
    encoder_depths=(4, 6, 4, 2, 2),
    encoder_factors=(4, 2, 8, 8),
    decoder_widths=(1024, 512, 512, 256, 128),
    decoder_depths=(2, 2, 4, 6, 4),
    decoder_factors=(8, 8, 2, 4),
    upsample_residual=False,
    decoder_spatial_padding_mode="zeros",
)
_TAESD = TAESDConfig(
    in_channels=3,
    out_channels=3,
    latent_channels=4,
    encoder_width=64,
    decoder_width=64,
    num_encoder_blocks=(1, 3, 3, 3),
    num_decoder_blocks=(3, 3, 3, 1),
)

MODELS: dict[str, Callable[[], Autoencoder]] = {
    "seedvr2": lambda: SeedVR2(SeedVR2Config()),
    "wan2.1": lambda: Wan(_WAN_2_1),
    "wan2.2": lambda: Wan(_WAN_2_2),
    "flux": lambda: AutoencoderKL(FLUX),
    "h3": lambda: MiniMaxH3(_H3),
    "ltx2.3": lambda: LTX(_LTX_2_3),
    "hunyuan1.5": lambda: HunyuanVideo15(HunyuanVideo15Config()),
    "hunyuan1.0": lambda: HunyuanVideo(HunyuanVideoConfig()),
    "cogvideox": lambda: CogVideoX(CogVideoXConfig()),
    "taesd": lambda: TAESD(_TAESD),
    "taew2.1": lambda: TAEHV(TAEHVConfig(latent_channels=16, patch_size=1, time_stride=4)),
}


def _wan_arguments(config: WanConfig) -> dict[str, Any]:
    return {
        "base_dim": config.encoder_widths[0],
        "decoder_base_dim": config.decoder_widths[-1],
        "latents_mean": [0.0] * config.z_dim,
        "latents_std": [1.0] * config.z_dim,
        **_fields(config, "z_dim", "in_channels", "out_channels", "patch_size", "is_residual", "scale_factor_spatial"),
    }


def _kl_arguments(config: KLConfig) -> dict[str, Any]:
    levels = len(config.block_out_channels)
    return {
        "down_block_types": ("DownEncoderBlock2D",) * levels,
        "up_block_types": ("UpDecoderBlock2D",) * levels,
        "sample_size": 1024,  # diffusers' default for the size of its tiles
        **_fields(config, "block_out_channels", "layers_per_block", "latent_channels"),
        **_fields(config, "use_quant_conv", "use_post_quant_conv"),
    }


def _ltx_arguments(config: LTXConfig) -> dict[str, Any]:
    """Returns diffusers' arguments, which list most of the decoder's settings from its last block to its first."""
    upsamplers = {8: "spatiotemporal", 4: "spatial", 2: "temporal"}
    widths = config.decoder_widths[::-1]
    return {
        "block_out_channels": config.encoder_widths[1:],
        "layers_per_block": config.encoder_depths,
        "decoder_block_out_channels": widths[1:],
        "decoder_layers_per_block": config.decoder_depths[::-1],
        "decoder_spatio_temporal_scaling": True,
        "decoder_inject_noise": False,
        "upsample_type": tuple(upsamplers[factor] for factor in config.decoder_factors),
        "upsample_factor": tuple(wider // narrower for narrower, wider in pairwise(widths)),
        "spatial_compression_ratio": 32,
        "temporal_compression_ratio": 8,
        **_fields(config, "upsample_residual", "decoder_causal", "decoder_spatial_padding_mode"),
    }


def _fields(config: object, *names: str) -> dict[str, Any]:
    return {name: getattr(config, name) for name in names}


def _sana_arguments() -> dict[str, Any]:
    """Returns those of Sana's DC-AE, f32c32."""
    levels = {
        "block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "block_out_channels": (128, 256, 512, 512, 1024, 1024),
        "qkv_multiscales": ((), (), (), (5,), (5,), (5,)),
    }
    return {
        **{f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in levels.items()},
        "encoder_layers_per_block": (2, 2, 2, 3, 3, 3),
        "decoder_layers_per_block": (3,) * 6,
        "upsample_block_type": "interpolate",
        "downsample_block_type": "Conv",
        "scaling_factor": 0.41407,
    }


# The name of each model's class in diffusers, and the arguments that differ from that class's defaults.
DIFFUSERS_MODULES: dict[str, tuple[str, dict[str, Any]]] = {
    "wan2.1": ("AutoencoderKLWan", {}),
    "wan2.2": ("AutoencoderKLWan", _wan_arguments(_WAN_2_2)),
    "qwen-image": ("AutoencoderKLQwenImage", {}),
    "flux": ("AutoencoderKL", _kl_arguments(FLUX)),
    "h3": ("AutoencoderKLMiniMaxH3", {}),
    "qwen-image2.1": ("AutoencoderKLQwenImage21", {}),
    "taesd": ("AutoencoderTiny", {}),
    "ltx2.3": ("AutoencoderKLLTX2Video", _ltx_arguments(_LTX_2_3)),
    "hunyuan1.5": ("AutoencoderKLHunyuanVideo15", {}),
    "hunyuan1.0": ("AutoencoderKLHunyuanVideo", {}),
    "cogvideox": ("AutoencoderKLCogVideoX", {}),
    "dc-ae": ("AutoencoderDC", _sana_arguments()),
}
WITHOUT_FAMILY = ("dc-ae",)  # these are converted as they are


def released_module(name: str, **changes: Any) -> Any:
    """Returns diffusers' module with a released config, and any `changes` to that. Its weights are not seeded."""
    import diffusers

    class_name, arguments = DIFFUSERS_MODULES[name]
    return getattr(diffusers, class_name)(**arguments | changes).requires_grad_(False).eval()
