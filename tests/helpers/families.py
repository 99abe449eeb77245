"""Narrow diffusers VAEs with every parameter drawn at random: the tests' reference for all families but SeedVR2."""

import functools

import diffusers
import torch
from safetensors.torch import save_file
from support import error, noise
from tiny_autoencoders import FORMS, TAEF2, TAEHV, taehv_tensors

from halovae.models import load_model


def _ldm(widths, **config):
    levels = len(widths)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels, "up_block_types": ["UpDecoderBlock2D"] * levels}
    return {
        "block_out_channels": widths,
        "norm_num_groups": 4,
        "layers_per_block": 1,
        "sample_size": 32,
        **blocks,
        **config,
    }


def _statistics(channels):
    return {"latents_mean": [0.1 * i for i in range(channels)], "latents_std": [1 + 0.2 * i for i in range(channels)]}


_LTX = {
    "latent_channels": 8,
    "block_out_channels": (16, 16, 16, 16),
    "decoder_block_out_channels": (16, 32, 64),
    "layers_per_block": (1,) * 5,
    "decoder_layers_per_block": (1,) * 4,
    "decoder_causal": False,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
_SEGMENTED = {"latent_channels": 4, "block_out_channels": (16, 16, 8, 8), "layers_per_block": 1, "norm_num_groups": 4}
CONFIGS = {
    "wan2.1": (
        "AutoencoderKLWan",
        {"base_dim": 12, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1, **_statistics(4)},
    ),
    "qwen-image": (
        "AutoencoderKLQwenImage",
        {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1, **_statistics(4)},
    ),
    "wan2.2": (
        "AutoencoderKLWan",
        {
            "base_dim": 8,
            "decoder_base_dim": 12,
            "z_dim": 6,
            "num_res_blocks": 1,
            "in_channels": 12,
            "out_channels": 12,
            "patch_size": 2,
            "is_residual": True,
            "scale_factor_spatial": 16,
            **_statistics(6),
        },
    ),
    "sdxl": ("AutoencoderKL", _ldm([8, 16, 16], scaling_factor=0.13025)),
    "flux1": (
        "AutoencoderKL",
        _ldm(
            [8, 16],
            latent_channels=4,
            use_quant_conv=False,
            use_post_quant_conv=False,
            scaling_factor=0.3611,
            shift_factor=0.1159,
            force_upcast=False,
        ),
    ),
    "flux2": ("AutoencoderKLFlux2", _ldm([8, 16], latent_channels=6, decoder_block_out_channels=[12, 8])),
    "h3": (
        "AutoencoderKLMiniMaxH3",
        {
            "latent_channels": 6,
            "block_out_channels": [4, 8, 8, 8, 16],
            "layers_per_block": 1,
            "norm_num_groups": 2,
            "spatial_downsample_factors": [2, 2, 2, 2, 1],
            "temporal_downsample_factors": [1, 2, 2, 1, 1],
            "decoder_num_layers": 2,
            "decoder_num_attention_heads": 2,
            "decoder_attention_head_dim": 16,
            **_statistics(6),
        },
    ),
    "qwen-image2.1": (
        "AutoencoderKLQwenImage21",
        {"base_dim": 4, "decoder_base_dim": 6, "z_dim": 4, "num_res_blocks": 1, **_statistics(4)},
    ),
    "taesd": (
        "AutoencoderTiny",
        {
            "encoder_block_out_channels": (8,) * 4,
            "decoder_block_out_channels": (8,) * 4,
            "num_encoder_blocks": (1, 1, 1, 2),
            "num_decoder_blocks": (2, 1, 1, 1),
        },
    ),
    "ltx2.0": ("AutoencoderKLLTX2Video", _LTX),
    "ltx2.3": (
        "AutoencoderKLLTX2Video",
        {
            **_LTX,
            "decoder_block_out_channels": (16, 16, 32, 32),
            "decoder_layers_per_block": (1,) * 5,
            "decoder_spatio_temporal_scaling": True,
            "decoder_inject_noise": False,
            "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
            "upsample_residual": False,
            "upsample_factor": (2, 1, 2, 1),
            "decoder_spatial_padding_mode": "zeros",
        },
    ),
    "ltx0.9.5": (
        "AutoencoderKLLTXVideo",
        {
            **_LTX,
            "block_out_channels": (8, 16, 16, 16, 16),
            "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
            "spatio_temporal_scaling": (True,) * 4,
            "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
            "decoder_spatio_temporal_scaling": (True,) * 3,
            "decoder_inject_noise": (False,) * 4,
            "upsample_residual": (True,) * 3,
            "upsample_factor": (2, 2, 2),
            "timestep_conditioning": True,
        },
    ),
    "hunyuan1.5": (
        "AutoencoderKLHunyuanVideo15",
        {"latent_channels": 4, "block_out_channels": (8, 8, 8, 16, 16), "layers_per_block": 1},
    ),
    "hunyuan1.0": ("AutoencoderKLHunyuanVideo", _SEGMENTED),
    "cogvideox": ("AutoencoderKLCogVideoX", _SEGMENTED),
    "mochi": (
        "AutoencoderKLMochi",
        {
            "encoder_block_out_channels": (32, 64, 32, 32),
            "decoder_block_out_channels": (32, 32, 32, 64),
            "layers_per_block": (1,) * 5,
        },
    ),
}
# Each is the model of its family that has the most kinds of layer. SeedVR2's is `support.TINY`.
ONE_OF_EACH_FAMILY = ("flux2", "wan2.2", "h3", "ltx0.9.5", "hunyuan1.5", "mochi", "taesd", "taew2_2")
ONE_OF_EACH_FAMILY += ("hunyuan1.0", "cogvideox")


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(tensor.shape, generator=generator)
            if tensor.ndim == 0:  # LTX's factor for the timestep
                continue
            if name.endswith(("gamma", "running_var", "latents_std")) or (tensor.ndim == 1 and name.endswith("weight")):
                values = 1 + 0.2 * values
            else:
                values *= 0.7 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3
            tensor.copy_(values)
    return module.requires_grad_(False).eval()


@functools.cache
def reference(name):
    return narrow(name)


def checkpoint(name, folder):
    """Saves one of CONFIGS as diffusers does, or a tiny autoencoder as its authors do. Returns the folder."""
    if name == "taef2":
        return TAEF2
    if name in (*TAEHV, *FORMS):
        folder.mkdir()
        save_file(taehv_tensors(name), folder / f"{name}.safetensors")
    else:
        reference(name).save_pretrained(folder)
    return folder


def expected(name, part, x):
    return call(reference(name), part, x)


def call(module, part, x, timestep=0.0):
    """A diffusers module's pixels or moments. Images come and go as (B, C, H, W)."""
    if x.ndim == 4 and isinstance(module, diffusers.AutoencoderKLQwenImage21):
        return call(module, part, x[:, :, None])[:, :, 0]
    if len(x) > 1 and isinstance(module, diffusers.AutoencoderKLHunyuanVideo15):  # its mask fails on a batch
        return torch.cat([call(module, part, item) for item in x.split(1)])
    if part == "encoder":
        result = module.encode(x)
        return result.latents if isinstance(module, diffusers.AutoencoderTiny) else result.latent_dist.parameters
    if module.config.get("timestep_conditioning"):
        return module.decode(x, torch.full((len(x),), timestep)).sample
    return module.decode(x).sample


def sample(name, part, latents, rows, columns, batch=1):
    traits = load_model(reference(name)).traits
    scale, frames = traits.input_scale(part), traits.pixel_frames(latents) if part == "encoder" else latents
    x = noise(batch, traits.input_channels(part), frames, rows * scale, columns * scale)
    return x if traits.time_stride else x[:, :, 0]


def assert_same_output(source, model, tolerance=1e-5):
    """Each part of `model` computes what `source` does, which is a diffusers module or the name of one in CONFIGS."""
    module = reference(source) if isinstance(source, str) else source
    traits = model.traits
    is_video = traits.time_stride is not None
    if traits.windows is not None:
        frames = {"encoder": 22, "decoder": 7}
    elif is_video:
        frames = {"encoder": traits.pixel_frames(2), "decoder": 2}
    else:
        frames = {"encoder": 1, "decoder": 1}
    assert model.parts
    for part in model.parts:
        side = traits.input_scale(part)
        x = noise(1, traits.input_channels(part), frames[part], 3 * side, 2 * side)
        given = x if is_video else x[:, :, 0]
        wanted = call(module, part, given)
        assert error(model.float_copy().run(part, x).view_as(wanted), wanted) < tolerance


def narrow(name, **changes):
    """One of CONFIGS with some values changed, as a new module that a test may alter."""
    kind, config = CONFIGS[name]
    return randomised(getattr(diffusers, kind)(**config | changes))


# What a file of weights alone does not tell about the narrow models.
UNSTATED = {
    "sdxl": {"norm_num_groups": 4},
    "flux1": {"norm_num_groups": 4},
    "flux2": {"norm_num_groups": 4},
    "hunyuan1.0": {"norm_num_groups": 4},
    "cogvideox": {"norm_num_groups": 4},
    "h3": {"norm_num_groups": 2, "decoder_attention_head_dim": 16},
}


def load_tensors(folder, tensors, config=None, metadata=None):
    """Saves tensors as a file with no config beside it, and loads that."""
    path = folder / f"weights-{len(list(folder.iterdir()))}.safetensors"
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, metadata)
    return load_model(path, config=config)
