"""MiniMax H3: a causal convolutional encoder and a transformer decoder, both defined on tiles and windows of frames."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from halovae.bundle.traits import Hosts, Padding, PartName, Positive, Tiling, Traits, Windows
from halovae.errors import CheckpointError
from halovae.models.checkpoints.checkpoint import LDM_LEVEL_NAMES, QUANT_CONV_NAMES, Checkpoint
from halovae.models.checkpoints.plain_weights import with_separate_projections
from halovae.models.checkpoints.settings import ConfigKeys, Settings, configure
from halovae.models.nn.autoencoder import AboveZero, Autoencoder, Epsilon, Statistics
from halovae.models.nn.blocks import Style, resnets
from halovae.models.nn.layers import Causal, Chain, Conv, GroupNorm, TimeSpace
from halovae.models.nn.ops import append_rows, rearrange, widen
from halovae.models.nn.rotary import Rotary, Table, tile_table

log = logging.getLogger("halovae")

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
        super().__init__(config)
        rate, side = config.stride
        window_latents = 1 + (config.clip_length - 1) // rate
        if (config.clip_length - 1) % rate or config.token_drop >= window_latents:
            raise ValueError(f"clip_length must be a multiple of {rate} plus 1, and longer than token_drop latents")
        if config.tile_size % side or config.tile_overlap % side or config.tile_overlap >= config.tile_size:
            raise ValueError(f"tile_size and a smaller tile_overlap must be multiples of {side}")
        self.tiling = Tiling(side=config.tile_size, overlap=config.tile_overlap)
        self.windows = Windows(frames=config.clip_length, latents=window_latents, drop=config.token_drop)
        self.traits = Traits(
            "MiniMax H3",
            config.latent_channels,
            stride=side,
            time_stride=rate,
            half="float16",
            space=config.standardised_space(config.latent_channels),
            pixel_channels=(config.in_channels, config.out_channels),
            pixel_mean=config.pixel_mean or (0.485, 0.456, 0.406),  # ImageNet's
            pixel_std=config.pixel_std or (0.229, 0.224, 0.225),
            tiling=self.tiling,
            windows=self.windows,
            hosts=Hosts(diffusers_class="AutoencoderKLMiniMaxH3", comfy_normalises=True, comfy_stills_differ=True),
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
        if checkpoint.main_part == "encoder":
            return is_3d and checkpoint.has(r"encoder\.norm_out\.bias") and not checkpoint.has(r"encoder\.mid")
        return "decoder.register_tokens" in checkpoint.tensors and (is_3d or "encoder" not in checkpoint.parts)

    @classmethod
    def adapt(cls, checkpoint: Checkpoint) -> tuple[Settings[H3Config], Checkpoint]:
        is_original = checkpoint.has(r"decoder\.x_embedder")
        _refuse_other_decoders(checkpoint)
        if checkpoint.has(_DETAIL_BRANCH):
            log.warning("%s has a branch that takes detail from a source image, which is left out", checkpoint.name)
        checkpoint = checkpoint.without(r"decoder\.mask_token").without(_DETAIL_BRANCH).renamed(_NAMES)
        checkpoint = replace(checkpoint, config={**_comfy_config(checkpoint), **checkpoint.config})
        settings = _settings(checkpoint)
        if is_original:
            return settings, _with_own_projections(checkpoint, settings.config.decoder_attention_head_dim)
        return settings, with_separate_projections(checkpoint)


# The aliases, and the keys with a dot, are those of the original configs.
_KEYS = ConfigKeys(
    aliases={
        "embed_dim": "latent_channels",
        "out_ch": "out_channels",
        "num_res_blocks": "layers_per_block",
        "space_down": "spatial_downsample_factors",
        "time_down": "temporal_downsample_factors",
        "padding_mode": "spatial_padding_mode",
        "vae_clip_length": "clip_length",
        "vae_token_drop": "token_drop",
        "vae_tile_size": "tile_size",
        "vae_tile_overlap_min": "tile_overlap",
        "vit_decoder_kwargs.num_layers": "decoder_num_layers",
        "vit_decoder_kwargs.heads": "decoder_num_attention_heads",
        "vit_decoder_kwargs.dim_head": "decoder_attention_head_dim",
        "vit_decoder_kwargs.rope_theta": "decoder_rope_theta",
        "vit_decoder_kwargs.rope_dim_ratio": "decoder_rope_dim_ratio",
    },
    expected={
        "causal_decoder": (False,),
        "causal_encoder": (True,),
        "pixel_norm_type": ("imagenet",),
        "scaling_factor": (1,),
        "shift_factor": (0,),
        "use_vit_decoder": (True,),
        "use_3d_conv": (True,),
        "use_t_isolated_gn": (True,),
        "vae_encoder_tiling": (True,),
        "vae_decoder_tiling": (True,),
        "vit_decoder_2d": (False,),
        "vit_decoder_kwargs.ffn_activation_fn": ("silu",),
        "vit_decoder_kwargs.ffn_use_gated": (True,),
        "vit_decoder_kwargs.norm_affine": (True,),
        "vit_decoder_kwargs.norm_type": ("rms_norm",),
        "vit_decoder_kwargs.qk_norm_affine": (False,),
        "vit_decoder_kwargs.qk_norm_type": ("rms_norm",),
    },
    harmless=(
        *("ch", "ch_mult", "z_channels", "vae_ratio", "vae_ratio_t", "decoder_ffn_mult", "decoder_num_attention_heads"),
        *("vae_chunk_dim", "vae_parallel_tiling", "vae_encoder_parallel", "vae_decoder_parallel"),
        *("source_path", "source_class_name", "source_safetensors_path", "mode", "space_up"),
    ),
    trained=(
        *("tile_size", "tile_overlap", "clip_length", "token_drop", "norm_eps", "spatial_padding_mode"),
        *("decoder_rope_theta", "decoder_rope_dim_ratio", "decoder_norm_eps"),
    ),
)
_RELEASED_SPACE_FACTORS = (2, 2, 2, 2, 1, 1)
_RELEASED_TIME_LEVELS = (1, 2)  # the levels that halve time, which shapes cannot tell
_DETAIL_BRANCH = r"detail_b32\."  # of the X2 fine-tune; decoding does not use it


def _refuse_other_decoders(checkpoint: Checkpoint) -> None:
    """Refuses the fine-tunes whose weights resemble H3's, but must be run in another way."""
    if checkpoint.has(r"decoder\.blocks\."):
        variant = "decodes a whole clip without tiles"
    elif checkpoint.metadata.get("h3_t1_direct") == "true":
        variant = "decodes a single latent frame without its window"
    else:
        return
    raise CheckpointError(
        f"{checkpoint.name} is a variant of MiniMax H3 that {variant}, which is not supported; use the video VAE"
    )


def _comfy_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the two original configs, which ComfyUI's file holds in its metadata, one inside the other."""
    try:
        outer = dict(json.loads(checkpoint.metadata.get("minimax_h3_video_vae", "{}")))
        inner = dict(outer.pop("source_config", {}))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the config in the metadata of {checkpoint.name} is damaged; fetch it again") from error
    return outer | inner


def _settings(checkpoint: Checkpoint) -> Settings[H3Config]:
    stated = {key: value for key, value in _KEYS.stated(checkpoint).items() if value is not None}
    measured = _measure(checkpoint)
    known = stated | measured
    space_factors = _factors(known, "spatial_downsample_factors", _RELEASED_SPACE_FACTORS)
    time_factors = [factor if level in _RELEASED_TIME_LEVELS else 1 for level, factor in enumerate(space_factors)]
    defaults: dict[str, Any] = {
        "spatial_downsample_factors": space_factors,
        "temporal_downsample_factors": time_factors,
    }
    if measured["latent_channels"] == MiniMaxH3.released["MiniMax H3"]:
        defaults |= _STATISTICS

    # A part that the checkpoint lacks gets the smallest sizes that make a valid config.
    unused: list[str] = []
    if "encoder" not in checkpoint.parts:
        width = stated.get("norm_num_groups", 32)
        defaults |= {"in_channels": 3, "block_out_channels": [width] * len(space_factors), "layers_per_block": 1}
        unused = ["in_channels", "block_out_channels", "layers_per_block"]
        unused += ["norm_num_groups", "norm_eps", "spatial_padding_mode"]
    if "decoder" not in checkpoint.parts:
        sizes = ["decoder_num_layers", "decoder_width", "decoder_ffn_width", "decoder_num_register_tokens"]
        defaults |= dict.fromkeys(sizes, 1) | {"out_channels": measured["in_channels"]}
        unused = ["out_channels", *(key for key in H3Config.__struct_fields__ if key.startswith("decoder_"))]
    else:
        measured |= _head_width(stated, measured["decoder_width"])
        block = math.prod(_factors(known, "temporal_downsample_factors", time_factors)) * math.prod(space_factors) ** 2
        likely_channels = (3, 12, measured.get("in_channels"), stated.get("out_channels"))
        measured["out_channels"] = _out_channels(checkpoint, block, likely_channels)

    settings = configure(checkpoint, H3Config, _KEYS, measured=measured, defaults=defaults, unused=unused)
    config = settings.config
    if "decoder" in checkpoint.parts and config.decoder_width % config.decoder_attention_head_dim:
        raise ValueError(f"decoder_attention_head_dim must divide the decoder's width, {config.decoder_width}")
    return settings


def _measure(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the fields that shapes settle."""
    measured: dict[str, Any] = {}
    if "encoder" in checkpoint.parts:
        widths = checkpoint.widths("encoder.down_blocks")
        halves = [checkpoint.has(rf"encoder\.down_blocks\.{level}\.downsamplers") for level in range(len(widths))]
        measured |= {
            "in_channels": checkpoint.size("encoder.conv_in.weight", axis=1),
            "latent_channels": checkpoint.size("encoder.conv_out.weight") // 2,
            "block_out_channels": widths,
            "layers_per_block": checkpoint.count("encoder.down_blocks.0.resnets"),
            "spatial_downsample_factors": [2 if halves_space else 1 for halves_space in halves],
        }
    if "decoder" in checkpoint.parts:
        measured |= {
            "latent_channels": checkpoint.size("decoder.proj_in.weight", axis=1),
            "decoder_num_layers": checkpoint.count("decoder.transformer_blocks"),
            "decoder_width": checkpoint.size("decoder.proj_in.weight"),
            "decoder_ffn_width": checkpoint.size("decoder.transformer_blocks.0.ff_out.weight", axis=1),
            "decoder_num_register_tokens": checkpoint.size("decoder.register_tokens", axis=-2),
        }
    return measured


def _factors(known: Mapping[str, Any], key: str, default: Sequence[int]) -> Sequence[int]:
    """Returns a list of factors that is needed before the config as a whole has been checked."""
    factors = known.get(key, default)
    if not isinstance(factors, list | tuple) or not all(isinstance(factor, int) and factor > 0 for factor in factors):
        raise ValueError(f"{key} must be a list with a stride for each level, found {factors!r}")
    return factors


def _head_width(stated: Mapping[str, Any], width: int) -> dict[str, int]:
    """Returns what the decoder's width makes of the width of its heads or of their number, whichever is stated."""
    head_width = stated.get("decoder_attention_head_dim")
    heads = stated.get("decoder_num_attention_heads")
    if isinstance(head_width, int) and head_width > 0:
        return {"decoder_num_attention_heads": width // head_width}
    if head_width is not None or heads is None:
        return {}
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise ValueError(f"decoder_num_attention_heads must divide the decoder's width, {width}, found {heads!r}")
    return {"decoder_attention_head_dim": width // heads}


def _out_channels(checkpoint: Checkpoint, block: int, likely_channels: Sequence[int | None]) -> int:
    """Returns the channels of the head, which has a row for each channel of a latent voxel's `block` pixels.

    A head that upscales has 12: RGB in patches of 2x2. An unlikely count could as well mean that the strides are not
    the assumed ones, so it is refused.
    """
    rows = checkpoint.size("decoder.proj_out.weight")
    channels, rest = divmod(rows, block)
    if rest or channels not in likely_channels:
        raise ValueError(
            f"decoder.proj_out has {rows} rows, where RGB takes {3 * block}. H3's image decoders are not supported, "
            "and a video fine-tune must state its out_channels and temporal_downsample_factors"
        )
    return channels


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
