"""Full-size models with seeded weights, for benchmarks. Run it to save one as a checkpoint."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.released import DIFFUSERS_MODULES, MODELS, WITHOUT_FAMILY, released_module
from halovae.bundle.traits import PartName, Traits
from halovae.exporters.frontend.model import from_autoencoder
from halovae.models import Autoencoder, load_model

SEEDED_MODELS = ("seedvr2", *DIFFUSERS_MODULES)


class SeededModel(NamedTuple):
    model: Autoencoder  # halovae's eager model
    diffusers_module: Any  # it shares the model's weights; None if diffusers does not have this VAE


def seeded(name: str) -> SeededModel:
    if name not in DIFFUSERS_MODULES:
        with torch.device("meta"):  # skips the initialisation of weights that are about to be replaced
            model = MODELS[name]()
        return SeededModel(model.to_empty(device="cpu").seed(), diffusers_module=None)
    module = released_module(name)
    if name in WITHOUT_FAMILY:
        holder = Autoencoder()  # for its way to seed weights
        holder.decoder = module
        holder.seed()
        return SeededModel(from_autoencoder(module, module.config, overrides={}), module)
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
        y = encoded.latent_dist.parameters if traits.has_variance else encoded[0]
    return y[:, :, None] if image else y


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SEEDED_MODELS)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a .safetensors file for seedvr2, else a folder")
    args = parser.parse_args()
    model, diffusers_module = seeded(args.model)
    if diffusers_module is None:
        save_file(model.state_dict(), args.out)
    else:
        diffusers_module.save_pretrained(args.out)


if __name__ == "__main__":
    main()
