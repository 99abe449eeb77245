"""Makes the nodes' VAE, from one of ComfyUI's own or from a bundle."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.bundle.folder import Bundle
from halovae.bundle.metrics import TOLERANCES
from halovae.bundle.traits import PartName, Traits
from halovae.errors import reporting_memory
from halovae.integrations.acceleration.checked import (
    OriginalIsFaster,
    ResultPair,
    Samples,
    checked_vae,
    require_a_fast_backend,
)
from halovae.integrations.acceleration.loading import AccelerationOptions, SelfBuildingVAE
from halovae.integrations.comfyui.vae import AcceleratedVAE
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer
from halovae.io.latents.comfy import require_known_scale
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import from_checkpoint, recognise
from halovae.models.rounding import Rounding
from halovae.models.source_module import small_input
from halovae.runtime.facts import Info

log = logging.getLogger("halovae")


@reporting_memory()
def accelerated(vae: Any, dtype: str | None, load_options: dict[str, Any]) -> Any:
    """Returns a new VAE, since other nodes share `vae`, or ComfyUI's own if that is the faster."""
    vae.throw_exception_if_invalid()
    original = vae.original if isinstance(vae, AcceleratedVAE) else vae
    tensors = vae.get_sd()
    options = AccelerationOptions.checked({**load_options, "device": original.device}, dtype)
    try:
        require_a_fast_backend(options)
        on_the_cpu = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
        kind, _ = recognise(Checkpoint("this VAE", on_the_cpu))
        checkpoint = Checkpoint("this VAE", on_the_cpu, kind.comfy_config(original.first_stage_model))
        model = from_checkpoint(checkpoint, kind.family, overrides=None)
        hosted = checked_vae(model, options, _samples(model), partial(_compare, original))
    except OriginalIsFaster as reason:
        log.warning("%s", reason)
        return original
    return AcceleratedVAE(vars(original), hosted, original)


def _samples(model: Autoencoder) -> Samples:
    """Runs halovae's eager model on the samples. ComfyUI's own VAE rounds too much to judge smooth pictures by."""
    samples: dict[PartName, tuple[Tensor, Tensor]] = {}
    for part in model.parts:
        x = small_input(model.traits, part, moments=samples["encoder"][1] if "encoder" in samples else None)
        with Rounding("float32"):
            samples[part] = (x, model.run(part, x, **model.traits.sample_numbers(part)))
    return samples


def _compare(original: Any, hosted: HostedVAE) -> list[ResultPair]:
    """Compares on noise at the nodes' interface, so that a change in ComfyUI's conventions shows too."""
    ours = AcceleratedVAE(vars(original), hosted, original)
    shape = small_input(hosted.traits, "encoder")[0].movedim(0, -1).shape
    pixels = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    if hosted.traits.hosts.comfy_lacks_causal_mask:
        log.warning(
            "halovae runs this VAE with its authors' causal mask, which ComfyUI lacks; "
            "so clips differ from ComfyUI's, and only a still is checked against it"
        )
        pixels = pixels[:1]
    rounding = TOLERANCES[dtype_name(original.vae_dtype)]
    latents = original.encode(pixels)
    return [
        ResultPair("encoder", ours.encode(pixels), latents, rounding),
        ResultPair("decoder", _decoded(ours, latents), _decoded(original, latents), rounding),
    ]


def _decoded(vae: Any, latents: Tensor) -> Tensor:
    """Decodes with fixed noise, which some VAEs draw, and clamps, which ComfyUI's TAEHV does not."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return vae.decode(latents).clamp(0, 1)


def from_bundle(bundle: Path, load_options: dict[str, Any]) -> AcceleratedVAE:
    options = AccelerationOptions.checked({**load_options, "device": comfy.model_management.vae_device()})
    require_known_scale(Info.of(Bundle(bundle).manifest))
    hosted = SelfBuildingVAE(bundle, options)
    # This key makes ComfyUI's VAE that has no weights, with every member that this version of ComfyUI expects.
    weightless = comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(())})
    members = {**vars(weightless), **_geometry(hosted.traits), "first_stage_model": AbsentLayer()}
    return AcceleratedVAE(members, hosted)


def _geometry(traits: Traits) -> dict[str, Any]:
    """Returns the members from which nodes work out the sizes of latents."""
    stride = traits.stride * traits.pack
    members: dict[str, Any] = {
        "latent_channels": traits.diffusion_channels,
        "output_channels": traits.pixel_channels[0],
    }
    members["pad_channel_value"] = 1.0  # an RGBA VAE takes RGB as opaque
    if traits.time_stride is None:
        return {**members, "latent_dim": 2, "downscale_ratio": stride, "upscale_ratio": stride}
    strides = (traits.time_stride, stride, stride)
    return {
        **members,
        "latent_dim": 3,
        "downscale_ratio": (traits.frames.source_latent_frames, stride, stride),
        "upscale_ratio": (traits.pixel_frames, stride, stride),
        "downscale_index_formula": strides,
        "upscale_index_formula": strides,
    }
