"""Grids of overlapping tiles, each of which is computed alone. Lengths are in latent lines."""

import math
from dataclasses import dataclass
from itertools import product

from halovae.bundle.traits import Tiling
from halovae.runtime.planning.geometry import divide

_OVERLAP = 0.25  # of a tile's side, as in diffusers


@dataclass(frozen=True)
class Span:
    """A tile along one axis."""

    read: range  # the lines that are computed
    kept: range  # those of them that go into the result
    fade: int = 0  # this many of its first lines fade in from the previous tile's last


@dataclass(frozen=True)
class Tile:
    rows: Span
    columns: Span

    @property
    def size(self) -> tuple[int, int]:
        return len(self.rows.read), len(self.columns.read)


@dataclass(frozen=True)
class Grid:
    tiles: list[Tile]  # row by row
    tiles_per_row: int
    cumulative: bool = False  # a tile fades in from neighbours that are already blended


def model_grid(tiling: Tiling, stride: int, size: tuple[int, int]) -> Grid:
    """Returns the tiles that are part of a model's definition."""
    rows, columns = (_model_spans(tiling.tiles(length, stride)) for length in size)
    return Grid(_cross(rows, columns), len(columns))


def _model_spans(tiles: list[range]) -> list[Span]:
    """A tile is kept up to where the next one starts, and fades in over all that it shares with the one before."""
    spans = []
    for index, tile in enumerate(tiles):
        is_last = index == len(tiles) - 1
        kept_until = tile.stop if is_last else tiles[index + 1].start
        fade = tiles[index - 1].stop - tile.start if index > 0 else 0
        spans.append(Span(tile, range(tile.start, kept_until), fade))
    return spans


def blended_grid(side: int, size: tuple[int, int]) -> Grid:
    """Returns the tiles of diffusers' tiled decode: they overlap by a quarter, and end at the frame's edge."""
    fits_one_tile = max(size) <= side
    step = side if fits_one_tile else max(int(side * (1 - _OVERLAP)), 1)
    rows, columns = (_blended_spans(length, side, step) for length in size)
    return Grid(_cross(rows, columns), len(columns), cumulative=True)


def _blended_spans(length: int, side: int, step: int) -> list[Span]:
    spans = []
    for start in range(0, length, step):
        read = range(start, min(start + side, length))
        kept = range(start, min(start + step, length))
        spans.append(Span(read, kept, fade=side - step if start > 0 else 0))
    return spans


def patch_grid(side: int, size: tuple[int, int], count: int) -> Grid:
    """Returns `count` tiles, each computed with a margin that is then cut off. The grid is as square as it can be."""
    height, width = size
    tiles_per_column = max(divisor for divisor in range(1, math.isqrt(count) + 1) if count % divisor == 0)
    kept_rows = divide(range(height), tiles_per_column)
    kept_columns = divide(range(width), count // tiles_per_column)
    tiles = []
    for rows, columns in product(kept_rows, kept_columns):
        margin = max(int(side * _OVERLAP), min(len(rows), len(columns))) // 2
        tiles.append(Tile(_with_margin(rows, margin, height), _with_margin(columns, margin, width)))
    return Grid(tiles, len(kept_columns))


def _with_margin(kept: range, margin: int, length: int) -> Span:
    return Span(range(max(kept.start - margin, 0), min(kept.stop + margin, length)), kept)


def _cross(rows: list[Span], columns: list[Span]) -> list[Tile]:
    return [Tile(row, column) for row, column in product(rows, columns)]
