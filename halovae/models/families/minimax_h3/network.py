"""The config and the layers of MiniMax H3. They see one tile of one window."""

import math
from functools import partial
from itertools import pairwise
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Padding, Positive
from halovae.models.nn.autoencoder import AboveZero, Epsilon, Statistics
from halovae.models.nn.blocks import Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, TimeSpace
from halovae.models.nn.ops import append_rows, rearrange, widen
from halovae.models.nn.rotary import Rotary, Table, tile_table


class H3Config(Statistics, frozen=True):
    """The names are diffusers'. The fields with a default are those that cannot be read from shapes."""

    in_channels: int
    out_channels: int
    latent_channels: int
    block_out_channels: tuple[int, ...]
    layers_per_block: int
    decoder_num_layers: int
    decoder_width: int
    decoder_ffn_width: int
    decoder_num_register_tokens: int
    spatial_downsample_factors: tuple[Positive, ...]
    temporal_downsample_factors: tuple[Positive, ...]
    decoder_attention_head_dim: Positive = 64
    norm_num_groups: Positive = 32
    norm_eps: Epsilon = 1e-6
    spatial_padding_mode: Padding = "reflect"
    decoder_rope_theta: AboveZero = 100.0
    decoder_rope_dim_ratio: Annotated[float, Meta(gt=0, le=1)] = 0.75
    decoder_norm_eps: Epsilon = 1e-5
    clip_length: Positive = 17  # the frames of a window
    token_drop: Positive = 3  # the latent frames that are cut from the end of an encoded clip
    tile_size: Positive = 256
    tile_overlap: Positive = 64

    @property
    def stride(self) -> TimeSpace:
        """The block of pixels that one latent voxel stands for."""
        return TimeSpace(math.prod(self.temporal_downsample_factors), math.prod(self.spatial_downsample_factors))


class Block(nn.Module):
    """A transformer block: attention, then a gated feed-forward network, each scaled and added to the stream."""

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width = config.decoder_width
        self.head_width = config.decoder_attention_head_dim
        self.eps = config.decoder_norm_eps
        self.norm1 = nn.RMSNorm(width, self.eps)
        self.norm2 = nn.RMSNorm(width, self.eps)
        self.to_q = nn.Linear(width, width)
        self.to_k = nn.Linear(width, width)
        self.to_v = nn.Linear(width, width)
        self.to_out = nn.Linear(width, width)
        self.ff_in = nn.Linear(width, 2 * config.decoder_ffn_width)
        self.ff_out = nn.Linear(config.decoder_ffn_width, width)
        self.scale1 = nn.Parameter(torch.zeros(width))
        self.scale2 = nn.Parameter(torch.zeros(width))
        self.rotary = Rotary("half-split")

    def forward(self, x: Tensor, table: Table) -> Tensor:
        x = x + widen(self._attend(self.norm1(x), table)) * self.scale1
        return x + widen(self._feed_forward(self.norm2(x))) * self.scale2

    def _attend(self, x: Tensor, table: Table) -> Tensor:
        into_heads = "b s (n d) -> b s n d"
        queries = rearrange(self.to_q(x), into_heads, d=self.head_width)
        keys = rearrange(self.to_k(x), into_heads, d=self.head_width)
        values = rearrange(self.to_v(x), into_heads, d=self.head_width)
        queries = self._norm_and_turn(queries, table)
        keys = self._norm_and_turn(keys, table)
        heads_first = "b s n d -> b n s d"
        mixed = functional.scaled_dot_product_attention(
            rearrange(queries, heads_first), rearrange(keys, heads_first), rearrange(values, heads_first)
        )
        return self.to_out(rearrange(mixed, "b n s d -> b s (n d)"))

    def _norm_and_turn(self, heads: Tensor, table: Table) -> Tensor:
        return self.rotary(functional.rms_norm(heads, [self.head_width], eps=self.eps), table.cos, table.sin)

    def _feed_forward(self, x: Tensor) -> Tensor:
        projected = self.ff_in(x)
        half = self.ff_out.in_features
        hidden, gate = projected[..., :half], projected[..., half:]
        return self.ff_out(hidden * functional.silu(gate))


class Decoder(Causal):
    """Decodes one tile of one window, and keeps no state. Each latent voxel is a token, and becomes many pixels."""

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        self.config = config
        rate, side = config.stride
        self.post_quant_conv = Conv(config.latent_channels, config.latent_channels, filter_size=(1, 1))
        self.proj_in = nn.Linear(config.latent_channels, config.decoder_width)
        self.register_tokens = nn.Parameter(torch.zeros(config.decoder_num_register_tokens, config.decoder_width))
        self.transformer_blocks = nn.ModuleList(Block(config) for _ in range(config.decoder_num_layers))
        self.norm_out = nn.LayerNorm(config.decoder_width, config.decoder_norm_eps)
        self.proj_out = nn.Linear(config.decoder_width, config.out_channels * rate * side * side)

    def forward(self, latents: Tensor, past: None = None) -> tuple[Tensor, None]:
        config = self.config
        extra_tokens = functional.pad(self.register_tokens, (0, 0, 0, 1))  # the registers, and one token of zeros
        turned_channels = int(config.decoder_attention_head_dim * config.decoder_rope_dim_ratio)
        table = tile_table(latents, turned_channels, config.decoder_rope_theta, len(extra_tokens))

        x, _ = self.post_quant_conv(latents)
        x = self.proj_in(rearrange(x, "b c t h w -> b (t h w) c"))
        x = append_rows(widen(x), extra_tokens)  # the residual stream outgrows float16
        for block in self.transformer_blocks:
            x = block(x, table)
        x = self.proj_out(self.norm_out(x))[:, : -len(extra_tokens)]

        frames, rows, columns = latents.shape[2:]
        rate, side = config.stride
        into_pixels = "b (t h w) (c dt dy dx) -> b c (t dt) (h dy) (w dx)"
        return rearrange(x, into_pixels, t=frames, h=rows, w=columns, dt=rate, dy=side, dx=side), None


def make_encoder(config: H3Config) -> Chain:
    conv = partial(Conv, space=config.spatial_padding_mode, time="zeros")
    style = Style(conv=conv, norm=partial(GroupNorm, config.norm_num_groups, eps=config.norm_eps))
    widths = config.block_out_channels
    strides = zip(config.temporal_downsample_factors, config.spatial_downsample_factors, strict=True)
    levels = []
    for (previous_width, width), stride in zip(pairwise([widths[0], *widths]), strides, strict=True):
        if stride not in ((1, 1), (1, 2), (2, 2)):
            time, space = stride
            raise ValueError(f"a level can halve space, or space and time, but not divide them by ({space}, {time})")
        downsamplers = None if stride == (1, 1) else Chain(Chain(conv=conv(width, width, stride=stride)))
        blocks = resnets(style, previous_width, width, config.layers_per_block)
        levels.append(Chain(resnets=blocks, downsamplers=downsamplers))
    return Chain(
        conv_in=conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        norm_out=style.norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=conv(widths[-1], 2 * config.latent_channels),
        quant_conv=Conv(2 * config.latent_channels, 2 * config.latent_channels, filter_size=(1, 1)),
    )
