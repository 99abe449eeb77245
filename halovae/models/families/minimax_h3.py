"""MiniMax H3: a causal convolutional encoder and a transformer decoder, both defined on tiles and windows of frames."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import LatentSpace, Padding, Tiling, Traits, Windows
from halovae.models.checkpoints.checkpoint import LDM_LEVEL_NAMES, QUANT_CONV_NAMES, Checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, State
from halovae.models.nn.ops import append_rows, rearrange, widen
from halovae.models.nn.rotary import Rotary, Table, tile_table

_Positive = Annotated[int, Meta(gt=0)]

# fmt: off
_STATISTICS = {  # of the released VAE, rounded; a checkpoint's own config comes first
    "latents_mean": (
        0.858090, -0.960659, 1.066164, -0.509033, -0.272758, -1.367541, -0.255325, -0.269076,
        -0.537684, -0.046410, 0.665737, 0.196901, -0.546061, -0.403534, -0.236830, 0.259285,
        -0.301339, 0.211342, -1.120685, 0.358193, -0.042251, 0.260483, 0.228641, 0.705603),
    "latents_std": (
        1.222377, 1.276726, 1.683177, 1.754946, 1.563622, 2.194144, 0.965314, 1.056989,
        0.841949, 0.772995, 1.895594, 0.946842, 0.799681, 0.449889, 0.719740, 0.693629,
        2.961095, 2.769420, 3.049618, 2.108805, 3.276226, 3.162736, 2.281681, 2.612784),
}
# fmt: on


class H3Config(Struct, frozen=True):
    """The names are diffusers'. What has a default cannot be read from shapes."""

    in_channels: int
    out_channels: int
    latent_channels: int
    block_out_channels: tuple[int, ...]
    layers_per_block: int
    decoder_num_layers: int
    decoder_width: int
    decoder_ffn_width: int
    decoder_num_register_tokens: int
    spatial_downsample_factors: tuple[_Positive, ...]
    temporal_downsample_factors: tuple[_Positive, ...]
    decoder_attention_head_dim: _Positive = 64
    norm_num_groups: _Positive = 32
    norm_eps: float = 1e-6
    spatial_padding_mode: Padding = "reflect"
    decoder_rope_theta: float = 100.0
    decoder_rope_dim_ratio: float = 0.75
    decoder_norm_eps: float = 1e-5
    clip_length: _Positive = 17
    token_drop: _Positive = 3
    tile_size: _Positive = 256
    tile_overlap: _Positive = 64
    latents_mean: tuple[float, ...] = ()
    latents_std: tuple[float, ...] = ()


class Block(nn.Module):
    def __init__(self, config: H3Config) -> None:
        super().__init__()
        width, self.head, self.eps = config.decoder_width, config.decoder_attention_head_dim, config.decoder_norm_eps
        self.norm1, self.norm2 = nn.RMSNorm(width, self.eps), nn.RMSNorm(width, self.eps)
        self.to_q, self.to_k, self.to_v, self.to_out = (nn.Linear(width, width) for _ in range(4))
        self.ff_in, self.ff_out = (
            nn.Linear(width, 2 * config.decoder_ffn_width),
            nn.Linear(config.decoder_ffn_width, width),
        )
        self.scale1, self.scale2 = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(width))
        self.rotary = Rotary("half-split")

    def forward(self, x: Tensor, table: Table) -> Tensor:
        y = self.norm1(x)
        q, k, v = (rearrange(to(y), "b s (n d) -> b s n d", d=self.head) for to in (self.to_q, self.to_k, self.to_v))
        q, k = (self.rotary(functional.rms_norm(side, [self.head], None, self.eps), *table) for side in (q, k))
        q, k, v = (rearrange(side, "b s n d -> b n s d") for side in (q, k, v))
        y = functional.scaled_dot_product_attention(q, k, v)
        x = x + widen(self.to_out(rearrange(y, "b n s d -> b s (n d)"))) * self.scale1
        y, half = self.ff_in(self.norm2(x)), self.ff_out.in_features
        return x + widen(self.ff_out(y[..., :half] * functional.silu(y[..., half:]))) * self.scale2


class Decoder(Causal):
    """One tile of one window: each latent voxel is a token, and becomes a block of pixels. It keeps no state."""

    def __init__(self, config: H3Config, rate: int, side: int) -> None:
        super().__init__()
        self.config, self.block = config, {"dt": rate, "dy": side, "dx": side}
        self.post_quant_conv = Conv(config.latent_channels, config.latent_channels, (1, 1))
        self.proj_in = nn.Linear(config.latent_channels, config.decoder_width)
        self.register_tokens = nn.Parameter(torch.zeros(config.decoder_num_register_tokens, config.decoder_width))
        self.transformer_blocks = nn.ModuleList(Block(config) for _ in range(config.decoder_num_layers))
        self.norm_out = nn.LayerNorm(config.decoder_width, config.decoder_norm_eps)
        self.proj_out = nn.Linear(config.decoder_width, config.out_channels * rate * side * side)

    def forward(self, latents: Tensor, past: None = None) -> tuple[Tensor, None]:
        config, (frames, rows, columns) = self.config, latents.shape[2:]
        extra = functional.pad(self.register_tokens, (0, 0, 0, 1))  # and a token of zeros
        turned = int(config.decoder_attention_head_dim * config.decoder_rope_dim_ratio)
        table = tile_table(latents, turned, config.decoder_rope_theta, len(extra))
        x = self.proj_in(rearrange(self.post_quant_conv(latents)[0], "b c t h w -> b (t h w) c"))
        x = append_rows(widen(x), extra)  # the residual stream outgrows float16
        for block in self.transformer_blocks:
            x = block(x, table)
        x = self.proj_out(self.norm_out(x))[:, : -len(extra)]
        pattern = "b (t h w) (c dt dy dx) -> b c (t dt) (h dy) (w dx)"
        return rearrange(x, pattern, t=frames, h=rows, w=columns, **self.block), None


def _encoder(config: H3Config) -> Chain:
    conv = partial(Conv, space=config.spatial_padding_mode, time="zeros")
    style, widths = (
        Style(conv, partial(GroupNorm, config.norm_num_groups, eps=config.norm_eps)),
        config.block_out_channels,
    )
    strides = zip(config.temporal_downsample_factors, config.spatial_downsample_factors, strict=True)
    levels = []
    for (before, width), stride in zip(pairwise([widths[0], *widths]), strides, strict=True):
        if stride not in ((1, 1), (1, 2), (2, 2)):
            raise ValueError(f"a level can halve space, or space and time, but not divide them by {stride[::-1]}")
        down = Chain(Chain(conv=conv(width, width, stride=stride))) if stride != (1, 1) else None
        levels.append(Chain(resnets=resnets(style, before, width, config.layers_per_block), downsamplers=down))
    return Chain(
        conv_in=conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        norm_out=style.norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=conv(widths[-1], 2 * config.latent_channels),
        quant_conv=Conv(2 * config.latent_channels, 2 * config.latent_channels, (1, 1)),
    )


def _fade(previous: Tensor, current: Tensor, dim: int, length: int) -> Tensor:
    """`current`, its first `length` lines faded in from the last ones of `previous`."""
    weights = (torch.arange(length).to(current) / length).view(-1, *[1] * (4 - dim))
    head, rest = current.split([length, current.shape[dim] - length], dim)
    return torch.cat([torch.lerp(previous.narrow(dim, -length, length), head, weights), rest], dim)


class MiniMaxH3(Autoencoder):
    family = "minimax-h3"
    released = {"MiniMax H3": 24}

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        self.config = config
        rate, side = math.prod(config.temporal_downsample_factors), math.prod(config.spatial_downsample_factors)
        latents = 1 + (config.clip_length - 1) // rate
        if (config.clip_length - 1) % rate or config.token_drop >= latents:
            raise ValueError(f"clip_length must be a multiple of {rate} plus 1, and longer than token_drop latents")
        if config.tile_size % side or config.tile_overlap % side or config.tile_overlap >= config.tile_size:
            raise ValueError(f"tile_size and a smaller tile_overlap must be multiples of {side}")
        self.tiling = Tiling(config.tile_size, config.tile_overlap)
        self.windows = Windows(config.clip_length, latents, config.token_drop)
        stated = len(config.latents_mean) == len(config.latents_std) == config.latent_channels
        self.traits = Traits(
            "MiniMax H3",
            config.latent_channels,
            stride=side,
            time_stride=rate,
            half="float16",
            space=LatentSpace(mean=config.latents_mean, std=config.latents_std) if stated else None,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=(0.485, 0.456, 0.406),
            pixel_std=(0.229, 0.224, 0.225),
            tiling=self.tiling,
            windows=self.windows,
        )
        self.encoder, self.decoder = _encoder(config), Decoder(config, rate, side)

    def encode(self, pixels: Tensor) -> Tensor:
        length = self.windows.frames
        if pixels.shape[2] == 1:
            return self._tiled(self.encoder, pixels, self.traits.stride, 1)
        clips = functional.pad(pixels, (0, 0, 0, 0, 0, -pixels.shape[2] % length), "replicate").split(length, dim=2)
        moments = torch.cat([self._tiled(self.encoder, clip, self.traits.stride, 1) for clip in clips], dim=2)
        return moments[:, :, : -self.windows.drop]

    def decode(self, latents: Tensor) -> Tensor:
        windows, count = self.windows, latents.shape[2]
        padding = max(windows.span - count, (windows.span - count) % windows.latents)
        padded = functional.pad(latents, (0, 0, 0, 0, 0, padding), "replicate")
        period = windows.latents * math.prod(self.config.temporal_downsample_factors)
        lead = period - windows.frames  # a window's first latent stands for one frame, and the rest of its block is cut
        bodies, tail = [], None
        for start in range(0, count + padding - windows.span + 1, windows.latents):
            frames = self._tiled(self.decoder, padded[:, :, start : start + windows.span], 1, self.traits.stride)
            body = frames[:, :, lead:period]
            bodies.append(body if tail is None else _fade(tail, body, 2, tail.shape[2]))
            tail = frames[:, :, period + lead :]
        assert tail is not None
        return torch.cat([*bodies, tail], dim=2)[:, :, : self.traits.pixel_frames(count)]

    def _tiled(self, network: Callable[[Tensor], tuple[Tensor, State]], x: Tensor, inward: int, outward: int) -> Tensor:
        """Each tile fades in from the unblended ones above it and to its left, and overwrites what they put there."""
        rows, columns = (self.tiling.tiles(side // inward, self.traits.stride) for side in x.shape[3:])
        tiles = {
            (i, j): network(x[..., r.start * inward : r.stop * inward, c.start * inward : c.stop * inward])[0]
            for i, r in enumerate(rows)
            for j, c in enumerate(columns)
        }
        result = tiles[0, 0].new_empty(*tiles[0, 0].shape[:3], rows[-1].stop * outward, columns[-1].stop * outward)
        for (i, j), tile in tiles.items():
            r, c = rows[i], columns[j]
            if i:
                tile = _fade(tiles[i - 1, j], tile, 3, (rows[i - 1].stop - r.start) * outward)
            if j:
                tile = _fade(tiles[i, j - 1], tile, 4, (columns[j - 1].stop - c.start) * outward)
            result[..., r.start * outward : r.stop * outward, c.start * outward : c.stop * outward] = tile
        return result

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        first = checkpoint.tensors.get("encoder.conv_in.weight")
        return first is not None and first.ndim == 5 and "decoder.register_tokens" in checkpoint.tensors

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[H3Config, Checkpoint]:
        original = checkpoint.has(r"decoder\.x_embedder")
        checkpoint = checkpoint.without(r"decoder\.mask_token").renamed(_NAMES)
        widths = checkpoint.widths("encoder.down_blocks")
        space = [1 + checkpoint.has(rf"encoder\.down_blocks\.{level}\.downsamplers") for level in range(len(widths))]
        time = [1 + (level in (1, 2) and halves == 2) for level, halves in enumerate(space)]  # as released
        latents = checkpoint.size("decoder.proj_in.weight", 1)
        config = checkpoint.configure(
            H3Config,
            {"temporal_downsample_factors": time, "out_channels": 3, **(_STATISTICS if latents == 24 else {})},
            in_channels=checkpoint.size("encoder.conv_in.weight", 1),
            latent_channels=latents,
            block_out_channels=widths,
            layers_per_block=checkpoint.count("encoder.down_blocks.0.resnets"),
            decoder_num_layers=checkpoint.count("decoder.transformer_blocks"),
            decoder_width=checkpoint.size("decoder.proj_in.weight"),
            decoder_ffn_width=checkpoint.size("decoder.transformer_blocks.0.ff_out.weight", 1),
            decoder_num_register_tokens=checkpoint.size("decoder.register_tokens", -2),
            spatial_downsample_factors=space,
        )
        if config.decoder_width % config.decoder_attention_head_dim:
            raise ValueError(f"decoder_attention_head_dim must divide the decoder's width, {config.decoder_width}")
        return config, _unfused(checkpoint, config.decoder_attention_head_dim) if original else checkpoint


_NAMES = (
    *LDM_LEVEL_NAMES,
    (r"\.x_embedder\.", ".proj_in."),
    (r"\.attn\.to_out\.(0\.)?", ".to_out."),
    (r"\.attn\.", "."),
    (r"\.ff\.(w1|net\.0\.proj)\.", ".ff_in."),
    (r"\.ff\.(w2|net\.2)\.", ".ff_out."),
    *QUANT_CONV_NAMES,
)


def _unfused(checkpoint: Checkpoint, head: int) -> Checkpoint:
    """The original file interleaves q, k and v head by head, and has the feed-forward's gate first."""
    tensors: dict[str, Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        if re.search(r"\.to_qkv\.", key) and len(tensor) % (3 * head) == 0:
            parts = tensor.unflatten(0, (-1, 3, head)).unbind(1)
            tensors |= {key.replace("qkv", name): part.flatten(0, 1) for name, part in zip("qkv", parts, strict=True)}
        else:
            tensors[key] = tensor.roll(len(tensor) // 2, 0) if ".ff_in." in key else tensor
    return replace(checkpoint, tensors=tensors)
