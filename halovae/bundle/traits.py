"""What the runtime must know about a VAE, stated by its model and carried by its bundle."""

from typing import Literal, TypeAlias

from msgspec import Struct

PartName: TypeAlias = Literal["encoder", "decoder"]
Padding: TypeAlias = Literal["zeros", "reflect", "replicate"]

PARTS: tuple[PartName, ...] = ("encoder", "decoder")


class LatentSpace(Struct, frozen=True):
    """diffusion latent = ((z - mean) / std - shift) * scale, once `pack` x `pack` blocks have moved into channels."""

    scale: float = 1.0
    shift: float = 0.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    pack: int = 1


class Windows(Struct, frozen=True):
    """For a model that is defined on blended tiles and windows of frames, not on the whole clip."""

    tile: int  # pixels
    overlap: int  # the least overlap of two tiles, in pixels
    frames: int  # pixel frames that the encoder sees at once
    latents: int  # latent frames that it makes of them
    drop: int  # latent frames cut from the end of an encoded clip

    @property
    def span(self) -> int:
        """Latent frames that the decoder sees at once."""
        return 2 * self.latents - self.drop

    def tiles(self, length: int, stride: int) -> list[range]:
        """The fewest full tiles that cover `length` latent lines. Spare lines widen the overlaps, the first first."""
        side, overlap = self.tile // stride, self.overlap // stride
        if length <= side:
            return [range(length)]
        joins = -(-(length - side) // (side - overlap))
        each, odd = divmod(joins * (side - overlap) - (length - side), joins)
        starts = [index * (side - overlap - each) - min(index, odd) for index in range(joins + 1)]
        return [range(start, start + side) for start in starts]


class Traits(Struct, frozen=True):
    title: str
    latent_channels: int
    stride: int
    time_stride: int | None  # None for an image model
    half: Literal["float16", "bfloat16"]  # the 16-bit type in which the released weights are safe
    space: LatentSpace | None  # None if the checkpoint does not tell
    pixel_channels: tuple[int, int] = (3, 3)  # into the encoder, and out of the decoder
    pixel_mean: tuple[float, ...] = (0.5,)  # VAE pixels = (RGB in [0, 1] - mean) / std
    pixel_std: tuple[float, ...] = (0.5,)
    sample_size: int | None = None  # the tile side of the approximate strategies, where they apply
    windows: Windows | None = None

    def channels(self, part: PartName) -> tuple[int, int]:
        """Channels into and out of a part."""
        if part == "encoder":
            return self.pixel_channels[0], 2 * self.latent_channels
        return self.latent_channels, self.pixel_channels[1]

    def scales(self, part: PartName) -> tuple[int, int]:
        """Rows into and out of a part, per latent row."""
        return (self.stride, 1) if part == "encoder" else (1, self.stride)

    def latent_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """The fewest latent rows and columns that decode to at least `size` pixels."""
        return -(-size[0] // self.stride), -(-size[1] // self.stride)

    def latent_frames(self, frames: int) -> int:
        """The fewest latent frames that decode to at least `frames` frames."""
        if frames == 1 or self.time_stride is None:
            return frames
        if self.windows is None:
            return 1 + -(-(frames - 1) // self.time_stride)
        tail = self.windows.latents - self.windows.drop
        tail_frames = 1 + (tail - 1) * self.time_stride
        return tail + self.windows.latents * -(-(frames - tail_frames) // self.windows.frames)

    def pixel_frames(self, latents: int) -> int:
        """The frames that `latents` latent frames decode to."""
        windows, rest = (0, latents) if self.windows is None else divmod(latents, self.windows.latents)
        frames = 1 + (rest - 1) * (self.time_stride or 1) if rest else 0
        return frames + (windows * self.windows.frames if self.windows else 0)
