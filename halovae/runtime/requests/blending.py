"""Puts overlapping tiles or windows together, each fading in from the one before."""

import torch
from torch import Tensor

from halovae.runtime.planning.division import Grid


def stitch(grid: Grid, results: list[Tensor], scale: int, frames: Tensor) -> None:
    """Fills the whole `frames`. `results` has a tensor for each tile, with `scale` lines for each latent line."""
    for index, tile in enumerate(grid.tiles):
        result = results[index]
        if tile.rows.fade:
            result = fade(results[index - grid.tiles_per_row], result, -2, tile.rows.fade * scale)
        if tile.columns.fade:
            result = fade(results[index - 1], result, -1, tile.columns.fade * scale)
        if grid.cumulative:
            results[index] = result
        kept_rows = scaled(tile.rows.kept, scale, origin=tile.rows.read.start)
        kept_columns = scaled(tile.columns.kept, scale, origin=tile.columns.read.start)
        kept = result[..., kept_rows, kept_columns]
        frames[..., scaled(tile.rows.kept, scale), scaled(tile.columns.kept, scale)] = kept


def scaled(lines: range, scale: int, origin: int = 0) -> slice:
    """Returns the slice that holds these latent lines, in a tensor that starts at the latent line `origin`."""
    return slice((lines.start - origin) * scale, (lines.stop - origin) * scale)


def fade(previous: Tensor, current: Tensor, dim: int, length: int) -> Tensor:
    """Returns a copy of `current` whose first `length` entries along `dim` fade in from the last of `previous`."""
    length = min(length, previous.shape[dim], current.shape[dim])
    shape = [1] * current.ndim
    shape[dim] = length
    weights = (torch.arange(length, device=current.device) / length).to(current.dtype).view(shape)
    result = current.clone()
    result.narrow(dim, 0, length).lerp_(previous.narrow(dim, -length, length), 1 - weights)
    return result
