"""MiniMax H3: a causal convolutional encoder and a transformer decoder, both defined on tiles and windows of frames."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import LatentSpace, Padding, PartName, Positive, Tiling, Traits, Windows
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.key_names import LDM_LEVEL_NAMES, QUANT_CONV_NAMES
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.nn.blocks import Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, TimeSpace
from halovae.models.nn.ops import append_rows, rearrange, widen
from halovae.models.nn.rotary import Rotary
from halovae.models.nn.rotary_tables import Table, tile_table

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
    norm_eps: float = 1e-6
    spatial_padding_mode: Padding = "reflect"
    decoder_rope_theta: float = 100.0
    decoder_rope_dim_ratio: float = 0.75
    decoder_norm_eps: float = 1e-5
    clip_length: Positive = 17  # the frames of a window
    token_drop: Positive = 3  # the latent frames that are cut from the end of an encoded clip
    tile_size: Positive = 256
    tile_overlap: Positive = 64
    latents_mean: tuple[float, ...] = ()
    latents_std: tuple[float, ...] = ()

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


def _encoder(config: H3Config) -> Chain:
    conv = partial(Conv, space=config.spatial_padding_mode, time="zeros")
    style = Style(conv=conv, norm=partial(GroupNorm, config.norm_num_groups, eps=config.norm_eps))
    widths = config.block_out_channels
    strides = zip(config.temporal_downsample_factors, config.spatial_downsample_factors, strict=True)
    levels = []
    previous_width = widths[0]
    for width, stride in zip(widths, strides, strict=True):
        if stride not in ((1, 1), (1, 2), (2, 2)):
            time, space = stride
            raise ValueError(f"a level can halve space, or space and time, but not divide them by ({space}, {time})")
        downsamplers = None if stride == (1, 1) else Chain(Chain(conv=conv(width, width, stride=stride)))
        blocks = resnets(style, previous_width, width, config.layers_per_block)
        levels.append(Chain(resnets=blocks, downsamplers=downsamplers))
        previous_width = width
    return Chain(
        conv_in=conv(config.in_channels, widths[0]),
        down_blocks=Chain(*levels),
        norm_out=style.norm(widths[-1]),
        activation=nn.SiLU(),
        conv_out=conv(widths[-1], 2 * config.latent_channels),
        quant_conv=Conv(2 * config.latent_channels, 2 * config.latent_channels, filter_size=(1, 1)),
    )


def _fade(previous: Tensor, current: Tensor, dim: int, length: int) -> Tensor:
    """Returns `current`, with its first `length` entries along `dim` faded in from the last ones of `previous`."""
    shape = [1] * current.ndim
    shape[dim] = length
    weights = (torch.arange(length).to(current) / length).view(shape)
    head, rest = current.split([length, current.shape[dim] - length], dim)
    return torch.cat([torch.lerp(previous.narrow(dim, -length, length), head, weights), rest], dim)


def _repeat_last_frame(x: Tensor, count: int) -> Tensor:
    return functional.pad(x, (0, 0, 0, 0, 0, count), "replicate")


def _scaled(latent_lines: range, scale: int) -> slice:
    return slice(latent_lines.start * scale, latent_lines.stop * scale)


class MiniMaxH3(Autoencoder):
    family = "minimax-h3"
    released = {"MiniMax H3": 24}

    def __init__(self, config: H3Config) -> None:
        super().__init__()
        self.config = config
        rate, side = config.stride
        window_latents = 1 + (config.clip_length - 1) // rate
        if (config.clip_length - 1) % rate or config.token_drop >= window_latents:
            raise ValueError(f"clip_length must be a multiple of {rate} plus 1, and longer than token_drop latents")
        if config.tile_size % side or config.tile_overlap % side or config.tile_overlap >= config.tile_size:
            raise ValueError(f"tile_size and a smaller tile_overlap must be multiples of {side}")
        self.tiling = Tiling(side=config.tile_size, overlap=config.tile_overlap)
        self.windows = Windows(frames=config.clip_length, latents=window_latents, drop=config.token_drop)
        has_statistics = len(config.latents_mean) == len(config.latents_std) == config.latent_channels
        self.traits = Traits(
            "MiniMax H3",
            config.latent_channels,
            stride=side,
            time_stride=rate,
            half="float16",
            space=LatentSpace(mean=config.latents_mean, std=config.latents_std) if has_statistics else None,
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=(0.485, 0.456, 0.406),  # ImageNet's
            pixel_std=(0.229, 0.224, 0.225),
            tiling=self.tiling,
            windows=self.windows,
        )
        self.encoder = _encoder(config)
        self.decoder = Decoder(config)

    def encode(self, pixels: Tensor) -> Tensor:
        frames = pixels.shape[2]
        if frames == 1:
            return self._run_tiled("encoder", pixels)
        missing = -frames % self.windows.frames  # to fill the last window
        windows = _repeat_last_frame(pixels, missing).split(self.windows.frames, dim=2)
        moments = torch.cat([self._run_tiled("encoder", window) for window in windows], dim=2)
        return moments[:, :, : -self.windows.drop]

    def decode(self, latents: Tensor) -> Tensor:
        """Decodes a clip window by window.

        A window sees its own latents and the first few of the next window. Its own make its body. The others make its
        tail, from which the next body fades in.
        """
        windows = self.windows
        count = latents.shape[2]
        # The clip is padded to one span, or beyond that until the last window's span is full.
        missing = max(windows.span - count, (windows.span - count) % windows.latents)
        padded = _repeat_last_frame(latents, missing)

        # Every latent decodes to as many frames, but a window's first stands for only one. The surplus is cut off.
        body_end = windows.latents * self.config.stride.time
        surplus = body_end - windows.frames
        pieces = []
        tail = None
        for start in range(0, padded.shape[2] - windows.span + 1, windows.latents):
            frames = self._run_tiled("decoder", padded[:, :, start : start + windows.span])
            body = frames[:, :, surplus:body_end]
            if tail is not None:
                body = _fade(tail, body, dim=2, length=tail.shape[2])
            pieces.append(body)
            tail = frames[:, :, body_end + surplus :]
        assert tail is not None
        return torch.cat([*pieces, tail], dim=2)[:, :, : self.traits.pixel_frames(count)]

    def _run_tiled(self, part: PartName, x: Tensor) -> Tensor:
        """Runs a part on the overlapping tiles of one window.

        Each tile fades in from the unblended ones above it and to its left, and overwrites what they put there.
        """
        input_scale, output_scale = self.traits.input_scale(part), self.traits.output_scale(part)
        height, width = x.shape[3] // input_scale, x.shape[4] // input_scale  # in latent lines
        row_ranges = self.tiling.tiles(height, self.traits.stride)
        column_ranges = self.tiling.tiles(width, self.traits.stride)
        tiles = {}
        for i, rows in enumerate(row_ranges):
            for j, columns in enumerate(column_ranges):
                tiles[i, j], _ = self.run_chunk(part, x[..., _scaled(rows, input_scale), _scaled(columns, input_scale)])

        batch, channels, frames = tiles[0, 0].shape[:3]
        result = tiles[0, 0].new_empty(batch, channels, frames, height * output_scale, width * output_scale)
        for (i, j), tile in tiles.items():
            rows, columns = row_ranges[i], column_ranges[j]
            if i > 0:
                overlap = row_ranges[i - 1].stop - rows.start
                tile = _fade(tiles[i - 1, j], tile, dim=3, length=overlap * output_scale)
            if j > 0:
                overlap = column_ranges[j - 1].stop - columns.start
                tile = _fade(tiles[i, j - 1], tile, dim=4, length=overlap * output_scale)
            result[..., _scaled(rows, output_scale), _scaled(columns, output_scale)] = tile
        return result

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        is_3d = checkpoint.has_tensor("encoder.conv_in.weight", ndim=5)
        return is_3d and "decoder.register_tokens" in checkpoint.tensors

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[H3Config, Checkpoint]:
        is_original = checkpoint.has(r"decoder\.x_embedder")
        checkpoint = checkpoint.without(r"decoder\.mask_token").renamed(_NAMES)
        widths = checkpoint.widths("encoder.down_blocks")
        space_factors, time_factors = [], []
        for level in range(len(widths)):
            halves_space = checkpoint.has(rf"encoder\.down_blocks\.{level}\.downsamplers")
            halves_time = halves_space and level in (1, 2)  # as released; shapes cannot tell
            space_factors.append(2 if halves_space else 1)
            time_factors.append(2 if halves_time else 1)

        latent_channels = checkpoint.size("decoder.proj_in.weight", axis=1)
        defaults: dict[str, Any] = {"temporal_downsample_factors": time_factors, "out_channels": 3}
        if latent_channels == len(_STATISTICS["latents_mean"]):
            defaults |= _STATISTICS
        config = checkpoint.configure(
            H3Config,
            defaults=defaults,
            in_channels=checkpoint.size("encoder.conv_in.weight", axis=1),
            latent_channels=latent_channels,
            block_out_channels=widths,
            layers_per_block=checkpoint.count("encoder.down_blocks.0.resnets"),
            decoder_num_layers=checkpoint.count("decoder.transformer_blocks"),
            decoder_width=checkpoint.size("decoder.proj_in.weight"),
            decoder_ffn_width=checkpoint.size("decoder.transformer_blocks.0.ff_out.weight", axis=1),
            decoder_num_register_tokens=checkpoint.size("decoder.register_tokens", axis=-2),
            spatial_downsample_factors=space_factors,
        )
        if config.decoder_width % config.decoder_attention_head_dim:
            raise ValueError(f"decoder_attention_head_dim must divide the decoder's width, {config.decoder_width}")
        if is_original:
            checkpoint = _with_own_projections(checkpoint, config.decoder_attention_head_dim)
        return config, checkpoint


# From the original names, and from diffusers', to the model's.
_NAMES = (
    *LDM_LEVEL_NAMES,
    (r"\.x_embedder\.", ".proj_in."),
    (r"\.attn\.to_out\.(0\.)?", ".to_out."),
    (r"\.attn\.", "."),
    (r"\.ff\.(w1|net\.0\.proj)\.", ".ff_in."),
    (r"\.ff\.(w2|net\.2)\.", ".ff_out."),
    *QUANT_CONV_NAMES,
)


def _with_own_projections(checkpoint: Checkpoint, head_width: int) -> Checkpoint:
    """Converts the original file's projections, which interleave q, k and v head by head, and have the gate first."""
    tensors: dict[str, Tensor] = {}
    for key, tensor in checkpoint.tensors.items():
        if ".to_qkv." in key and len(tensor) % (3 * head_width) == 0:
            by_head = tensor.unflatten(0, (-1, 3, head_width))  # (heads, q k v, head_width, ...)
            for index, name in enumerate("qkv"):
                tensors[key.replace("qkv", name)] = by_head[:, index].flatten(0, 1)
        elif ".ff_in." in key:
            tensors[key] = tensor.roll(len(tensor) // 2, dims=0)  # swaps the two halves
        else:
            tensors[key] = tensor
    return replace(checkpoint, tensors=tensors)
