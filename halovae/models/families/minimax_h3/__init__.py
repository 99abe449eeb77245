"""MiniMax H3: a causal convolutional encoder and a transformer decoder, both defined on tiles and windows of frames."""

import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle.traits import Hosts, PartName, Tiling, Traits, Windows
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.settings import Settings
from halovae.models.families.minimax_h3.formats import adapt
from halovae.models.families.minimax_h3.network import Decoder, H3Config, make_encoder
from halovae.models.nn.autoencoder import Autoencoder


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
        self.encoder = make_encoder(config)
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
        return adapt(checkpoint)
