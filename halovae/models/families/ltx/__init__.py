"""LTX-2 and LTX-Video 0.9.5 and later. The encoder is causal, and the released decoders look ahead in time."""

from typing import Any

import torch
from torch import Tensor

from halovae.bundle.traits import Hosts, LatentSpace, PartName, Traits
from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.families.ltx.formats import adapt, without_diffusion_decoder
from halovae.models.families.ltx.network import Decoder, LTXConfig, make_encoder, total_stride
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.layers import State
from halovae.models.nn.ops import rearrange, repeat

_CONSTANT_LOG_VARIANCE = -30.0  # the lowest that the authors' posterior allows


class LTX(Autoencoder):
    family = "ltx"
    released = {"LTX-2": 128, "LTX-Video 0.9.5 and later": 128}

    def __init__(self, config: LTXConfig) -> None:
        super().__init__(config)
        stride = total_stride(config.decoder_factors)
        if stride != total_stride(config.encoder_factors):
            raise ValueError("the decoder must undo the encoder's strides")
        space: LatentSpace | None = None
        if config.latents_mean and config.latents_std:
            space = config.scaled_space(config.latent_channels, config.scaling_factor, shift=None)
        diffusers_class = "AutoencoderKLLTXVideo" if config.timestep_conditioning else "AutoencoderKLLTX2Video"
        self.traits = Traits(
            "LTX",
            config.latent_channels,
            stride=stride.space * config.patch_size,
            time_stride=stride.time,
            half="float16",
            space=space,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.5,),
            pixel_std=config.pixel_std or (0.5,),
            takes_timestep=config.timestep_conditioning,
            hosts=Hosts(diffusers_class=diffusers_class, comfy_normalises=True),
        )
        self.encoder = make_encoder(config)
        self.decoder = Decoder(config)

    def require(self, part: PartName) -> None:
        if part == "decoder" and self.config.has_diffusion_decoder:
            raise CheckpointError(
                "this checkpoint holds the diffusion decoder of LTX-2.5, which is not supported; use the file with "
                "`conv` in its name, or export with --parts encoder (parts=['encoder'] in Python)"
            )
        super().require(part)

    def encode_chunk(self, pixels: Tensor, past: State = None) -> tuple[Tensor, State]:
        side, channels = self.config.patch_size, self.config.latent_channels
        patches = rearrange(pixels, "b c t (h dy) (w dx) -> b (c dx dy) t h w", dy=side, dx=side)
        y, state = super().encode_chunk(patches, past)
        shared = y[:, channels:]
        if self.config.latent_log_var == "constant":
            shared = torch.zeros_like(shared) + _CONSTANT_LOG_VARIANCE
        log_variance = repeat(shared, "b c t h w -> b (c n) t h w", n=channels)
        return torch.cat([y[:, :channels], log_variance], dim=1), state

    @classmethod
    def comfy_config(cls, module: Any) -> dict[str, Any]:
        """Returns the original config, which ComfyUI's module keeps."""
        config = getattr(module, "config", None)
        return config if isinstance(config, dict) and config.keys() & {"decoder_blocks", "encoder"} else {}

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        checkpoint = without_diffusion_decoder(checkpoint)
        part = checkpoint.main_part
        first_resnet = rf"{part}\.(mid_block\.resnets|(down|up)_blocks\.0\.res_blocks)\.0\."
        has_weightless_norms = checkpoint.has(first_resnet + r"conv1\.") and not checkpoint.has(first_resnet + "norm1")
        return checkpoint.has_tensor(f"{part}.conv_in.conv.weight", ndim=5) and has_weightless_norms

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[LTXConfig], Checkpoint]:
        return adapt(checkpoint)
