"""The VAE that the nodes return."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Self

import comfy.model_management
import comfy.sd
import comfy.utils
import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import InputError
from halovae.integrations.hosted import HostedVAE
from halovae.io.latents.comfy import space_of, unfolded_shape
from halovae.runtime.execution.executor import HEADROOM
from halovae.runtime.ranks.own_ranks import devices_of_ranks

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
        if hosts.comfy_noise > 0:
            latents = torch.lerp(latents, torch.randn_like(latents), hosts.comfy_noise)
        if space_of(vae.info) == "diffusion":
            latents = vae.from_diffusion(latents)
        colours = self._run("decoder", latents, self.memory_used_decode(samples_in.shape)).movedim(1, -1)
        mean, std = self._pixel_statistics(colours)
        return colours.mul_(std).add_(mean).clamp_(0, 1)

    def encode(self, pixel_samples: Tensor) -> Tensor:
        """Takes colours in [0, 1] as (N, H, W, C), which to a video VAE is one clip, or as (B, T, H, W, C)."""
        frames = self.vae_encode_crop_pixels(pixel_samples.flatten(0, -4))
        if pixel_samples.ndim == 5:
            frames = frames.unflatten(0, pixel_samples.shape[:2])
        elif self.latent_dim == 3:
            frames = frames[None]
        mean, std = self._pixel_statistics(frames)
        pixels = (frames - mean).div_(std).movedim(-1, 1)
        moments = self._run("encoder", pixels, self.memory_used_encode(pixels.shape))
        latents = moments[:, : self.hosted.traits.latent_channels]
        if space_of(self.hosted.vae.info) == "diffusion":
            latents = self.hosted.vae.to_diffusion(latents)
        return latents.contiguous()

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
        return self._estimate("decoder", (rows * traits.pack, columns * traits.pack), pixel_frames)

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

    def _pixel_statistics(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.hosted.traits.pixel_mean), like.new_tensor(self.hosted.traits.pixel_std)

    def _run(self, part: PartName, x: Tensor, needed_bytes: int) -> Tensor:
        """Has ComfyUI make room, and gives it all back afterwards, since ComfyUI cannot evict halovae's memory."""
        room = needed_bytes / HEADROOM + comfy.model_management.extra_reserved_memory()
        for device in self._devices():
            comfy.model_management.free_memory(room, device)
        bar = comfy.utils.ProgressBar(1)

        def report(done: int, total: int) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            bar.update_absolute(done, total)

        try:
            result = self.hosted.run(
                part, x, self.output_device, report, timestep=self.hosted.traits.hosts.comfy_timestep
            )
        finally:
            self.hosted.vae.release()
        has_a_setting = hasattr(self, "vae_output_dtype")  # older versions of ComfyUI have none
        return result.to(self.vae_output_dtype() if has_a_setting else torch.float32)

    def _devices(self) -> list[torch.device]:
        vae = self.hosted.vae
        if vae.ranks == 1:
            return [vae.device]
        return devices_of_ranks(vae.device, vae.ranks, was_named=True)
