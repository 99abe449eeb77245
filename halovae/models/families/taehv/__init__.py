"""TAEHV, the tiny video autoencoder, in all its released forms, and FlashVSR's decoder. They have no variance."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Hosts, PartName, Traits, Windows
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.families.taehv.formats import RELEASES, adapt, recognises
from halovae.models.families.taehv.network import LEVELS, TAEHVConfig, make_decoder, make_encoder
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State
from halovae.models.nn.ops import drop_frames, rearrange

_FLASHVSR_CHANNELS = 784  # a block of the low-quality video, and then Wan 2.1's latents
_H3_WINDOWS = Windows(frames=17, latents=5, drop=3)


class TAEHV(Autoencoder):
    family = "taehv"
    released = {
        "TAEHV for Wan 2.1 or HunyuanVideo": 16,
        "TAEHV for HunyuanVideo 1.5": 32,
        "TAEHV for Wan 2.2": 48,
        "TAEHV for LTX": 128,
        "TAEHV for MiniMax H3": 24,
        "FlashVSR's decoder": _FLASHVSR_CHANNELS,
    }

    def __init__(self, config: TAEHVConfig) -> None:
        super().__init__(config)
        space, full_vae = config.spaces(RELEASES, config.latent_channels)
        cycle = _H3_WINDOWS if config.full_vae == "minimax-h3" else None
        if cycle is not None and config.time_stride != 4:
            raise ValueError(f"MiniMax H3 has a time_stride of 4, found {config.time_stride}")
        is_deep = config.decoder_form == "deep"
        self.traits = Traits(
            "FlashVSR's decoder" if is_deep else "TAEHV",
            config.latent_channels,
            stride=2**LEVELS * config.patch_size,
            time_stride=config.time_stride,
            half="bfloat16" if is_deep else "float16",
            space=space,
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            has_variance=False,
            encoder_lookahead=config.time_stride - 1 if cycle is None else 0,
            hosts=Hosts(comfy_scale_is_known=config.knows_vae_scale),
            full_vae=None if config.latent_channels == _FLASHVSR_CHANNELS else full_vae,
            cycle=cycle,
            pairs_frames=config.full_vae == "cogvideox",
        )
        self.encoder = make_encoder(config)
        self.decoder = make_decoder(config)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        """Frames are taken in groups from the first on. Copies of the last frame fill the last group.

        In MiniMax H3's windows, black frames fill the first group.
        """
        side, rate = self.config.patch_size, self.config.time_stride
        if not self.config.signed_pixels:
            pixels = (pixels + 1) / 2
        if past is None and self.traits.cycle is not None:
            pixels = torch.cat([torch.zeros_like(pixels[:, :, :1])] * (rate - 1) + [pixels], dim=2)
        if missing := -pixels.shape[2] % rate:
            pixels = torch.cat([pixels] + [pixels[:, :, -1:]] * missing, dim=2)
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dy dx) t h w", dy=side, dx=side)
        latents, state = super().encode_chunk(patches, past)
        return self.config.from_network(latents), state

    def decode_chunk(self, latents: Tensor, past: State = None) -> tuple[Tensor, State]:
        patches, state = super().decode_chunk(self.config.for_network(latents), past)
        if past is None and not self.traits.pairs_frames:  # a clip's first latent frame stands for one frame
            patches = drop_frames(patches, self.config.time_stride - 1)
        side = self.config.patch_size
        pixels = rearrange(patches, "b (c dy dx) t h w -> b c t (h dy) (w dx)", dy=side, dx=side)
        if not self.config.signed_pixels:
            pixels = 2 * pixels - 1
        if self.config.decoder_form == "deep":  # FlashVSR corrects the colours first, and clamps only then
            return pixels, state
        return torch.clamp(pixels, -1.0, 1.0), state

    def runs_in_chunks(self, part: PartName) -> bool:
        return self.traits.cycle is None and not self.traits.pairs_frames

    def encode(self, pixels: Tensor) -> Tensor:
        cycle, frames = self.traits.cycle, pixels.shape[2]
        if cycle is None:
            return super().encode(pixels)
        count = self.traits.latent_frames(frames)
        padded = functional.pad(pixels, (0, 0, 0, 0, 0, self.traits.pixel_frames(count) - frames), "replicate")
        return torch.cat([self.encode_chunk(window)[0] for window in padded.split(cycle.frames, dim=2)], dim=2)

    def decode(self, latents: Tensor) -> Tensor:
        pixels, cycle, rate = super().decode(latents), self.traits.cycle, self.config.time_stride
        if cycle is None:  # where frames are paired, the spare ones are still there
            return pixels[:, :, -self.traits.pixel_frames(latents.shape[2]) :]
        # Each window's first latent frame stands for one frame too. The frames before that one are spare.
        return pixels[:, :, torch.arange(pixels.shape[2]) % (cycle.latents * rate) < cycle.frames]

    @classmethod
    def comfy_config(cls, module: Any) -> dict[str, Any]:
        if not hasattr(module, "frames_to_trim"):  # which ComfyUI's own module has
            return {}
        is_light_tae = any(isinstance(layer, nn.LeakyReLU) for layer in module.modules())
        return {
            "act_fn": "leaky_relu" if is_light_tae else "relu",
            "signed_pixels": is_light_tae,
            "vae_scale": 1.0 if module.latent_format is None else module.latent_format().scale_factor,
        }

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return recognises(checkpoint)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[TAEHVConfig], Checkpoint]:
        return adapt(checkpoint)
