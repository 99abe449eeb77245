"""Runs a real ComfyUI's own nodes on its stock VAE and on halovae's, at full size with seeded weights, on the CPU.

Usage: real_comfyui.py CHECKOUT NAME FOLDER. It is a program, so that ComfyUI and its double never share a process.
"""

import asyncio
import json
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from families import randomised
from original_names import original_ldm, original_ltx, original_taesd, original_wan
from safetensors.torch import save_file
from support import error, noise
from tiny_autoencoders import taehv_tensors

import halovae
from benchmarks.released import released_module
from halovae.integrations import comfyui

NOT_IN_THIS_VERSION = 77

MODULES = {
    "sd": lambda: released_module("flux", latent_channels=4, use_quant_conv=True, use_post_quant_conv=True),
    "flux1": lambda: released_module("flux"),
    "flux2": diffusers.AutoencoderKLFlux2,
    "wan2.1": lambda: released_module("wan2.1"),
    "wan2.2": lambda: released_module("wan2.2"),
}


def ltx_blocks(depths, resamplers, multipliers):
    """From the pixels' end, runs of resnets and resamplers take turns."""
    blocks = [["res_x", {"num_layers": depths[0]}]]
    for depth, resampler, multiplier in zip(depths[1:], resamplers, multipliers, strict=True):
        blocks += [[resampler, {"multiplier": multiplier}], ["res_x", {"num_layers": depth}]]
    return blocks


def ltx_2_3_config():
    kinds = ["compress_space", "compress_time", "compress_all", "compress_all"]
    return {
        "dims": 3,
        "latent_channels": 128,
        "encoder_blocks": ltx_blocks((4, 6, 4, 2, 2), [f"{kind}_res" for kind in kinds], (2, 2, 2, 1)),
        "decoder_blocks": ltx_blocks((4, 6, 4, 2, 2), kinds, (2, 2, 1, 2)),
        "patch_size": 4,
        "norm_layer": "pixel_norm",
        "latent_log_var": "uniform",
        "spatial_padding_mode": "zeros",
    }


def comfyuis_file(name):
    """Returns the tensors and the metadata of a VAE that is exported from its file, and not from diffusers' module."""
    if name == "taehv":
        return dict(taehv_tensors("taew2_1")), None
    module = randomised(released_module(name))
    if name == "ltx2.3":
        return original_ltx(module), {"config": json.dumps({"vae": ltx_2_3_config()})}
    tensors = {"vae_scale": torch.tensor(0.18215), "vae_shift": torch.tensor(0.1)}
    for part in ("encoder", "decoder"):
        tensors |= {f"taesd_{part}.{key}": tensor for key, tensor in original_taesd(module, part).items()}
    return tensors, None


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
    if name in MODULES:
        source = randomised(MODULES[name]())
        stock = comfy.sd.VAE(sd=original_wan(source) if name.startswith("wan") else original_ldm(source))
    else:
        source, (tensors, metadata) = Path(folder, "vae.safetensors"), comfyuis_file(name)
        save_file(tensors, source, metadata)
        stock = comfy.sd.VAE(sd=tensors, metadata=metadata)
        if stock.first_stage_model is None:
            sys.exit(NOT_IN_THIS_VERSION)
    pixels = noise(11 if stock.latent_dim == 3 else 2, 50, 83, 3).sigmoid()
    latents = nodes.VAEEncode().encode(stock, pixels)[0]["samples"]
    decoded = nodes.VAEDecode().decode(stock, {"samples": latents})[0].clamp(0, 1)  # ComfyUI's TAEHV does not clamp

    (vae,) = nodes.NODE_CLASS_MAPPINGS["HalovaeAccelerateVAE"]().accelerate(stock)
    compare(nodes, f"{name}, accelerated:", vae, pixels, latents, decoded)
    check_progress_and_cancelling(vae, latents)

    halovae.export(source, Path(folder, "halovae", name), dtype="float32")
    (vae,) = nodes.NODE_CLASS_MAPPINGS["HalovaeLoadBundle"]().load(name)
    compare(nodes, f"{name}, from a bundle:", vae, pixels, latents, decoded)
    for member in ("latent_channels", "latent_dim", "downscale_index_formula", "upscale_index_formula"):
        assert getattr(vae, member) == getattr(stock, member), member
    for method in ("spacial_compression_encode", "spacial_compression_decode", "temporal_compression_decode"):
        assert getattr(vae, method)() == getattr(stock, method)(), method


if __name__ == "__main__":
    main(*sys.argv[1:])
