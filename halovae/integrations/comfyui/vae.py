"""The VAE that the nodes return, and how it is made from one of ComfyUI's own or from a bundle."""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from halovae.bundle.dtypes import dtype_name
from halovae.bundle.folder import Bundle
from halovae.bundle.traits import PARTS, PartName, Traits
from halovae.errors import InputError, reporting_memory
from halovae.integrations.acceleration.checked import (
    OriginalIsFaster,
    check_result,
    checked_vae,
    require_a_fast_backend,
)
from halovae.integrations.acceleration.loading import AccelerationOptions, SelfBuildingVAE
from halovae.integrations.hosted import HostedVAE
from halovae.integrations.modules import AbsentLayer
from halovae.io.latents.comfy import require_known_scale, unfolded_shape
from halovae.io.latents.spaces import comfy_conversion
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import from_checkpoint, recognise
from halovae.models.rounding import Rounding
from halovae.models.source_module import small_input
from halovae.runtime.execution.executor import HEADROOM
from halovae.runtime.ranks.processes import devices_of_ranks
from halovae.runtime.tensors import FrameFormat
from halovae.runtime.vae import Info

log = logging.getLogger("halovae")


class AcceleratedVAE(comfy.sd.VAE):
    """Has all the members of another of ComfyUI's VAEs, and encodes and decodes with halovae.

    It never calls the base class's `encode` or `decode`, which answer a lack of memory with blended tiles.
    """

    def __init__(self, members: Mapping[str, Any], hosted: HostedVAE, original: Any = None) -> None:
        """`original` is the VAE that was exported, if ComfyUI has it."""
        self.__dict__.update({name: value for name, value in members.items() if name not in vars(AcceleratedVAE)})
        self.hosted, self.original = hosted, original

    def clone(self) -> Self:
        return copy.copy(self)

    def get_sd(self) -> dict[str, Tensor]:
        if self.original is None:
            raise InputError("this VAE's weights are in its bundle; to save them, load the VAE from its checkpoint")
        return self.original.get_sd()

    def decode(self, samples_in: Tensor, vae_options: Mapping[str, Any] | None = None) -> Tensor:
        """Returns colours in [0, 1], as (B, H, W, C) or (B, T, H, W, C)."""
        if vae_options:
            raise InputError(f"halovae's decode has no options, found {', '.join(vae_options)}; use the original VAE")
        vae, hosts = self.hosted.vae, self.hosted.traits.hosts
        latents = samples_in.reshape(self._latents_shape(samples_in.shape)).float()
        is_still = latents.ndim == 5 and latents.shape[2] == 1
        if is_still and hosts.comfy_stills_differ and self.original is not None:
            log.info("the original VAE decodes this still, since ComfyUI does that in another way than the model")
            return self.original.decode(samples_in)
        if self.latent_dim == 2 and latents.ndim == 5:
            latents = latents[:, :, 0]
        timestep = hosts.comfy_timestep if self.hosted.traits.takes_timestep else None
        if timestep is not None:
            latents = torch.lerp(latents, torch.randn_like(latents), hosts.comfy_noise)
        latents = comfy_conversion(vae.info).to_vae(latents)
        pixels = self._run("decoder", latents, self.memory_used_decode(samples_in.shape), timestep)
        clip = pixels if pixels.ndim == 5 else pixels[:, :, None]
        self._frame_format(clip.shape[1]).write_frames(clip, clip.movedim(1, -1))  # in place
        return pixels.movedim(1, -1)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Takes colours in [0, 1] as (N, H, W, C), which to a video VAE is one clip, or as (B, T, H, W, C)."""
        frames = self.vae_encode_crop_pixels(pixel_samples.flatten(0, -4))
        if pixel_samples.ndim == 5:
            frames = frames.unflatten(0, pixel_samples.shape[:2])
        elif self.latent_dim == 3:
            frames = frames[None]
        pixels = torch.empty_like(frames).movedim(-1, 1)
        self._frame_format(frames.shape[-1]).write_pixels(frames, pixels)
        moments = self._run("encoder", pixels, self.memory_used_encode(pixels.shape))
        latents = moments[:, : self.hosted.traits.latent_channels]
        return comfy_conversion(self.hosted.vae.info).from_vae(latents).contiguous()

    # halovae tiles exactly, as far as memory demands, so the sizes of tiles mean nothing to it.

    def decode_tiled(self, samples: Tensor, *sizes: Any, **named_sizes: Any) -> Tensor:
        return self.decode(samples)

    def encode_tiled(self, pixel_samples: Tensor, *sizes: Any, **named_sizes: Any) -> Tensor:
        return self.encode(pixel_samples)

    def memory_used_decode(self, shape: Sequence[int], dtype: Any = None) -> int:
        """Returns the bytes on the device, with the weights, for ComfyUI's latents of this shape."""
        traits = self.hosted.traits
        _, _, *frames, rows, columns = self._latents_shape(shape)
        pixel_frames = traits.pixel_frames(frames[0]) if frames else 1
        return self._estimate("decoder", (rows * traits.stored_pack, columns * traits.stored_pack), pixel_frames)

    def memory_used_encode(self, shape: Sequence[int], dtype: Any = None) -> int:
        _, _, *frames, height, width = shape
        return self._estimate("encoder", (height, width), frames[0] if frames else 1)

    def _estimate(self, part: PartName, input_size: tuple[int, int], frames: int) -> int:
        size = self.hosted.traits.pixel_size(part, input_size)
        return self.hosted.vae_for(part, input_size).estimate(part, size, frames=frames)

    def _latents_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if len(shape) not in (4, 5):
            raise InputError(f"latents must be (B, C, T, H, W), or (B, C, H, W) for images; found {tuple(shape)}")
        return unfolded_shape(self.hosted.vae.info, tuple(shape))

    def _frame_format(self, channels: int) -> FrameFormat:
        """Takes each channel for a colour, since ComfyUI leaves an upscaling decoder's blocks in its channels."""
        mean, std = (
            tuple(values[channel * len(values) // channels] for channel in range(channels))
            for values in (self.hosted.traits.pixel_mean, self.hosted.traits.pixel_std)
        )
        return FrameFormat(channels, upscale=1, mean=mean, std=std)

    def _run(self, part: PartName, x: Tensor, needed_bytes: int, timestep: float | None = None) -> Tensor:
        """Has ComfyUI make room, and gives it all back afterwards, since ComfyUI cannot evict halovae's memory."""
        room = needed_bytes / HEADROOM + comfy.model_management.extra_reserved_memory()
        first, ranks = self.hosted.vae.device, self.hosted.vae.ranks
        devices = [first] if ranks == 1 else devices_of_ranks(first, ranks, was_named=True)
        for device in devices:
            comfy.model_management.free_memory(room, device)
        bar = comfy.utils.ProgressBar(1)

        def report(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(done, total)

        try:
            result = self.hosted.run(part, x, self.output_device, report, timestep=timestep)
        finally:
            self.hosted.vae.release()
        has_a_setting = hasattr(self, "vae_output_dtype")  # older versions of ComfyUI have none
        return result.to(self.vae_output_dtype() if has_a_setting else torch.float32)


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
        if not model.traits.hosts.comfy_scale_is_known:  # a module that holds no scale applies none
            model = from_checkpoint(checkpoint, kind.family, overrides={"vae_scale": 1})
        for part in PARTS:
            model.require(part)
        hosted = checked_vae(model, options, _samples(model), partial(_compare, original))
    except OriginalIsFaster as reason:
        log.warning("%s", reason)
        return original
    return AcceleratedVAE(vars(original), hosted, original)


def _samples(model: Autoencoder) -> dict[PartName, tuple[Tensor, Tensor]]:
    """Runs halovae's eager model on the samples. ComfyUI's own VAE rounds too much to judge smooth pictures by."""
    samples: dict[PartName, tuple[Tensor, Tensor]] = {}
    for part in model.parts:
        x = small_input(model.traits, part, moments=samples["encoder"][1] if "encoder" in samples else None)
        with Rounding("float32"):
            samples[part] = (x, model.run(part, x, **model.traits.sample_numbers(part)))
    return samples


def _compare(original: Any, hosted: HostedVAE) -> None:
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
    if hosted.traits.hosts.comfy_divides_time_otherwise:
        log.warning(
            "this VAE's result depends on how a clip is divided in time, and halovae divides it as diffusers does; "
            "so clips differ from ComfyUI's, and only a still is checked against it"
        )
        pixels = pixels[:1]
    dtype, latents = dtype_name(original.vae_dtype), original.encode(pixels)
    check_result(hosted, "encoder", ours.encode(pixels), latents, dtype)
    check_result(hosted, "decoder", _decoded(ours, latents), _decoded(original, latents), dtype)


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
    stride = traits.stride * traits.stored_pack
    members: dict[str, Any] = {
        "latent_channels": traits.latent_channels * traits.stored_pack**2,
        "output_channels": traits.pixel_channels[0],
        "pad_channel_value": 1.0,  # an RGBA VAE takes RGB as opaque
    }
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
