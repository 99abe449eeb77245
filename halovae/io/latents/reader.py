"""Reading latent files, a few frames at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from halovae.errors import InputError
from halovae.io.latents import comfy
from halovae.io.latents.layouts import AXES, checked_layout, infer_layout, own_layout
from halovae.io.latents.stored import StoredLatents, open_latents
from halovae.runtime.facts import Info


@dataclass(frozen=True)
class LatentFile:
    """A file's latents, seen as (B, C, T, H, W) whatever their own layout."""

    stored: StoredLatents
    layout: str

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = dict(zip(self.layout, self.stored.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in AXES)

    def __iter__(self) -> Iterator[Tensor]:
        """Reads each frame of each batch item in turn, as float32 (1, C, 1, H, W)."""
        return self.read(items_at_once=1, frames_at_once=1)

    def read(self, items_at_once: int, frames_at_once: int) -> Iterator[Tensor]:
        """Reads some frames of some batch items at a time, as float32 (B, C, T, H, W)."""
        batch, channels, frames, height, width = self.shape
        order = [self.layout.index(axis) for axis in AXES if axis in self.layout]
        for item in range(0, batch, items_at_once):
            for frame in range(0, frames, frames_at_once):
                selection = {"B": slice(item, item + items_at_once), "T": slice(frame, frame + frames_at_once)}
                values = self.stored.read(tuple(selection.get(axis, slice(None)) for axis in self.layout))
                items = min(items_at_once, batch - item)
                yield values.permute(order).reshape(items, channels, -1, height, width).contiguous()


def read_latents(path: Path, info: Info, layout: str | None = None) -> LatentFile:
    """Opens a file of latents for the VAE that `info` describes. By default, the layout is told from the shape."""
    stored = open_latents(path)
    if not 3 <= len(stored.shape) <= len(AXES) or 0 in stored.shape:
        raise InputError(f"{path} must hold latents such as (B, C, T, H, W) or (C, H, W), found {stored.shape}")
    if layout is not None:
        return LatentFile(stored, checked_layout(path, stored.shape, layout))
    if stored.is_comfy and stored.provenance is None:
        stored = replace(stored, shape=comfy.unfolded_shape(info, stored.shape))
    is_from_comfy_nodes = stored.is_comfy and len(stored.shape) == (4 if info.time_stride is None else 5)
    if stored.provenance is not None or is_from_comfy_nodes:
        return LatentFile(stored, own_layout(stored.shape))
    return LatentFile(stored, infer_layout(path, stored.shape, info))
