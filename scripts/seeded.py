"""Full-size models with seeded weights, for benchmarks. Run it to save one as a checkpoint."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from halovae.bundle.traits import PartName, Traits
from halovae.models import Autoencoder, load_model
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config

_FLUX = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "sample_size": 1024,
    "latent_channels": 16,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
}
_WAN_22 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "is_residual": True,
    "scale_factor_spatial": 16,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
}
_LTX_23 = {
    "block_out_channels": (256, 512, 1024, 1024),
    "layers_per_block": (4, 6, 4, 2, 2),
    "decoder_block_out_channels": (256, 512, 512, 1024),
    "decoder_layers_per_block": (4, 6, 4, 2, 2),
    "decoder_spatio_temporal_scaling": True,
    "decoder_inject_noise": False,
    "upsample_type": ("spatiotemporal", "spatiotemporal", "temporal", "spatial"),
    "upsample_residual": False,
    "upsample_factor": (2, 2, 1, 2),
    "decoder_causal": False,
    "decoder_spatial_padding_mode": "zeros",
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
# The name of each model's class in diffusers, and the arguments that differ from that class's defaults.
_DIFFUSERS: dict[str, tuple[str, dict[str, Any]]] = {
    "wan2.1": ("AutoencoderKLWan", {}),
    "wan2.2": ("AutoencoderKLWan", _WAN_22),
    "qwen-image": ("AutoencoderKLQwenImage", {}),
    "flux": ("AutoencoderKL", _FLUX),
    "h3": ("AutoencoderKLMiniMaxH3", {}),
    "qwen-image2.1": ("AutoencoderKLQwenImage21", {}),
    "taesd": ("AutoencoderTiny", {}),
    "ltx2.3": ("AutoencoderKLLTX2Video", _LTX_23),
    "hunyuan1.5": ("AutoencoderKLHunyuanVideo15", {}),
}
MODELS = ("seedvr2", *_DIFFUSERS)


class SeededModel(NamedTuple):
    model: Autoencoder  # halovae's eager model
    diffusers_module: Any  # it shares the model's weights; None if diffusers does not have this VAE


def released_module(name: str, **changes: Any) -> Any:
    """Returns diffusers' module with a released config, and any `changes` to that. Its weights are not seeded."""
    import diffusers

    class_name, config = _DIFFUSERS[name]
    return getattr(diffusers, class_name)(**config | changes).requires_grad_(False).eval()


def seeded(name: str) -> SeededModel:
    if name == "seedvr2":
        with torch.device("meta"):  # skips the initialisation of weights that are about to be replaced
            model = SeedVR2(SeedVR2Config())
        return SeededModel(model.to_empty(device="cpu").seed(), diffusers_module=None)
    module = released_module(name)
    return SeededModel(load_model(module).seed(), module)


def seeded_input(model: Autoencoder, part: PartName, frames: int, size: tuple[int, int]) -> Tensor:
    """Returns noise for `part` to take: pixels, or latents. `frames` and `size` count pixels for either part."""
    traits = model.traits
    length = frames if part == "encoder" else traits.latent_frames(frames)
    height, width = (side // traits.output_scale(part) for side in size)
    shape = (1, traits.input_channels(part), length, height, width)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if part == "encoder":
        return (noise * 0.5).clamp(-1, 1)
    return noise


def call_diffusers(module: Any, part: PartName, x: Tensor, traits: Traits) -> Tensor:
    image = traits.time_stride is None and not traits.stills_have_time_axis
    x = x[:, :, 0] if image else x
    if part == "decoder":
        y = module.decode(x).sample
    else:
        encoded = module.encode(x)
        y = encoded.latents if "latents" in encoded else encoded.latent_dist.parameters
    return y[:, :, None] if image else y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a .safetensors file for seedvr2, else a folder")
    args = parser.parse_args()
    model, diffusers_module = seeded(args.model)
    if diffusers_module is None:
        save_file(model.state_dict(), args.out)
    else:
        diffusers_module.save_pretrained(args.out)


if __name__ == "__main__":
    main()
