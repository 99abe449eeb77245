"""Runs a real ComfyUI's own nodes on its stock VAE and on halovae's, at full size with seeded weights, on the CPU.

Usage: real_comfyui.py CHECKOUT NAME FOLDER. It is a program, so that ComfyUI and its double never share a process.
"""

import asyncio
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from families import randomised
from original_names import original_ldm, original_wan
from support import error, noise

import halovae
from halovae.integrations import comfyui
from scripts.seeded import released_module

NOT_IN_THIS_VERSION = 77

MODULES = {
    "sd": lambda: released_module("flux", latent_channels=4, use_quant_conv=True, use_post_quant_conv=True),
    "flux1": lambda: released_module("flux"),
    "flux2": diffusers.AutoencoderKLFlux2,
    "wan2.1": lambda: released_module("wan2.1"),
    "wan2.2": lambda: released_module("wan2.2"),
}


def start_comfyui(checkout, folder):
    """Returns its module `nodes`, with the pack loaded as a custom node."""
    sys.path.insert(0, checkout)
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    import folder_paths
    import nodes

    folder_paths.models_dir = folder
    assert asyncio.run(nodes.load_custom_node(str(Path(comfyui.__file__).parent)))
    return nodes


def compare(nodes, title, vae, pixels, latents, decoded):
    samples = {"samples": latents}
    tiles = {"tile_size": 64, "overlap": 16, "temporal_size": 8, "temporal_overlap": 4}
    errors = {
        "VAEEncode": error(nodes.VAEEncode().encode(vae, pixels)[0]["samples"], latents),
        "VAEEncodeTiled": error(nodes.VAEEncodeTiled().encode(vae, pixels, **tiles)[0]["samples"], latents),
        "VAEDecode": error(nodes.VAEDecode().decode(vae, samples)[0], decoded),
        "VAEDecodeTiled": error(nodes.VAEDecodeTiled().decode(vae, samples, **tiles)[0], decoded),
    }
    print(title, {node: f"{value:.1e}" for node, value in errors.items()})
    assert max(errors.values()) < 1e-4


def check_progress_and_cancelling(vae, latents):
    import comfy.model_management
    import comfy.utils

    def cancel(done, total, preview, **more):
        comfy.model_management.interrupt_current_processing()

    comfy.utils.set_progress_bar_global_hook(cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        vae.decode(latents)
    comfy.utils.set_progress_bar_global_hook(None)


@torch.inference_mode()
def main(checkout, name, folder):
    nodes = start_comfyui(checkout, folder)
    import comfy.latent_formats
    import comfy.sd

    if name == "flux2" and not hasattr(comfy.latent_formats, "Flux2"):
        sys.exit(NOT_IN_THIS_VERSION)
    module = randomised(MODULES[name]())
    stock = comfy.sd.VAE(sd=original_wan(module) if name.startswith("wan") else original_ldm(module))
    pixels = noise(7 if name.startswith("wan") else 2, 50, 83, 3).sigmoid()
    latents = nodes.VAEEncode().encode(stock, pixels)[0]["samples"]
    (decoded,) = nodes.VAEDecode().decode(stock, {"samples": latents})

    (vae,) = nodes.NODE_CLASS_MAPPINGS["HalovaeAccelerateVAE"]().accelerate(stock)
    compare(nodes, f"{name}, accelerated:", vae, pixels, latents, decoded)
    check_progress_and_cancelling(vae, latents)

    halovae.export(module, Path(folder, "halovae", name), dtype="float32")
    (vae,) = nodes.NODE_CLASS_MAPPINGS["HalovaeLoadBundle"]().load(name)
    compare(nodes, f"{name}, from a bundle:", vae, pixels, latents, decoded)
    for member in ("latent_channels", "latent_dim", "downscale_index_formula", "upscale_index_formula"):
        assert getattr(vae, member) == getattr(stock, member), member
    for method in ("spacial_compression_encode", "spacial_compression_decode", "temporal_compression_decode"):
        assert getattr(vae, method)() == getattr(stock, method)(), method


if __name__ == "__main__":
    main(*sys.argv[1:])
