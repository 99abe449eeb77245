"""Narrow 2D autoencoders that halovae has no family for."""

import functools

import diffusers
import torch
from families import randomised
from torch import nn


def _dc_ae(**config):
    levels = {
        "block_types": ("ResBlock", "EfficientViTBlock", "EfficientViTBlock"),
        "block_out_channels": (8, 16, 16),
        "layers_per_block": (1, 1, 1),
        "qkv_multiscales": ((), (5,), (5,)),
    }
    both = {f"{part}_{key}": value for part in ("encoder", "decoder") for key, value in levels.items()}
    return diffusers.AutoencoderDC(latent_channels=4, attention_head_dim=8, scaling_factor=0.41407, **both | config)


def _vq(**config):
    return diffusers.VQModel(latent_channels=4, block_out_channels=(32, 32), num_vq_embeddings=64, **config)


class OwnAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.PReLU(8), nn.Conv2d(8, 5, 5, 2, 2))
        self.up = nn.Sequential(
            nn.ConvTranspose2d(5, 8, 4, 2, 1),
            nn.Mish(inplace=True),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(8, 3, 7, padding=3, padding_mode="reflect"),
            nn.Tanh(),
        )

    def encode(self, pixels):
        return self.down(pixels)

    def decode(self, latents):
        return self.up(latents)


MAKERS = {
    "sana": lambda: _dc_ae(upsample_block_type="interpolate", downsample_block_type="Conv"),
    "dc-ae-in": lambda: _dc_ae(
        decoder_norm_types=("batch_norm", "batch_norm", "rms_norm"), decoder_act_fns=("relu", "relu", "silu")
    ),
    "vq": lambda: _vq(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2),
    "movq": lambda: _vq(
        down_block_types=["DownEncoderBlock2D", "AttnDownEncoderBlock2D"],
        up_block_types=["AttnUpDecoderBlock2D", "UpDecoderBlock2D"],
        norm_type="spatial",
    ),
    "hunyuan-image": lambda: diffusers.AutoencoderKLHunyuanImage(
        3, 3, 4, block_out_channels=(32, 64, 64), layers_per_block=1, spatial_compression_ratio=4, sample_size=384
    ),
    "own": OwnAutoencoder,
}


def new_module(name):
    return randomised(MAKERS[name]())


module = functools.cache(new_module)


def result_of(module, part, x):
    result = module.encode(x) if part == "encoder" else module.decode(x)
    result = result if torch.is_tensor(result) else result[0]
    return result if torch.is_tensor(result) else result.parameters
