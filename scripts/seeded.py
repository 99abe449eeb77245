"""Full-size models with seeded weights, for benchmarks. Run it to save one as a checkpoint."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from halovae.bundle.traits import PartName
from halovae.models import Autoencoder, load_model
from halovae.models.families.seedvr2 import SeedVR2, SeedVR2Config

_LDM = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
    "sample_size": 1024,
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
_DIFFUSERS: dict[str, tuple[str, dict[str, Any]]] = {
    "wan2.1": ("AutoencoderKLWan", {}),
    "wan2.2": ("AutoencoderKLWan", _WAN_22),
    "qwen-image": ("AutoencoderKLQwenImage", {}),
    "flux": ("AutoencoderKL", {**_LDM, "latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}),
    "h3": ("AutoencoderKLMiniMaxH3", {}),
}
MODELS = ("seedvr2", *_DIFFUSERS)


def seeded(name: str) -> tuple[Autoencoder, Any]:
    """halovae's eager model, and diffusers' module of the same weights where diffusers has the VAE."""
    if name == "seedvr2":
        return _without_init(lambda: SeedVR2(SeedVR2Config())).seed(), None
    import diffusers

    kind, config = _DIFFUSERS[name]
    module = getattr(diffusers, kind)(**config).requires_grad_(False).eval()
    model = load_model(module).seed()  # it shares the module's tensors
    return model, module


def _without_init(make: Callable[[], nn.Module]) -> Any:
    with torch.device("meta"):
        return make().to_empty(device="cpu")


def seeded_input(model: Autoencoder, part: PartName, frames: int, size: tuple[int, int]) -> Tensor:
    traits = model.traits
    length = frames if part == "encoder" else traits.latent_frames(frames)
    shape = (1, traits.input_channels(part), length, *(side // traits.output_scale(part) for side in size))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values.mul(0.5).clamp(-1, 1) if part == "encoder" else values


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a .safetensors file for seedvr2, else a folder")
    args = parser.parse_args()
    model, module = seeded(args.model)
    save_file(model.state_dict(), args.out) if module is None else module.save_pretrained(args.out)
