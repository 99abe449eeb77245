"""Grids of independent tiles, and how their results are put together. Lengths are in latent lines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.runtime.planning.geometry import divide

_OVERLAP = 0.25  # of a tile's side, as in diffusers


@dataclass(frozen=True)
class Span:
    """A tile along one axis."""

    read: range
    kept: range
    fade: int = 0  # its first lines fade in from the previous tile's last


@dataclass(frozen=True)
class Grid:
    tiles: Sequence[tuple[Span, Span]]  # row by row
    columns: int
    cumulative: bool = False  # a tile fades in from neighbours that are already blended

    def stitch(self, results: list[Tensor], scale: int) -> Tensor:
        """`results` have `scale` lines per latent line."""
        rows, columns = (span.kept.stop * scale for span in self.tiles[-1])
        whole = results[0].new_empty(*results[0].shape[:-2], rows, columns)
        for index, (down, right) in enumerate(self.tiles):
            tile = results[index]
            for dim, span, neighbour in ((-2, down, index - self.columns), (-1, right, index - 1)):
                if span.fade:
                    tile = fade(results[neighbour], tile, dim, span.fade * scale)
            if self.cumulative:
                results[index] = tile
            source = [scaled(span.kept, scale, span.read.start) for span in (down, right)]
            whole[..., scaled(down.kept, scale), scaled(right.kept, scale)] = tile[..., source[0], source[1]]
        return whole


def scaled(lines: range, scale: int, origin: int = 0) -> slice:
    return slice((lines.start - origin) * scale, (lines.stop - origin) * scale)


def fade(previous: Tensor, current: Tensor, dim: int, length: int) -> Tensor:
    """A copy of `current` that fades in from the end of `previous`, over `length` lines of axis `dim` < 0."""
    length = min(length, previous.shape[dim], current.shape[dim])
    weights = (torch.arange(length, device=current.device) / length).to(current.dtype).view(-1, *[1] * (-1 - dim))
    result = current.clone()
    result.narrow(dim, 0, length).lerp_(previous.narrow(dim, -length, length), 1 - weights)
    return result


def model_grid(traits: Traits, size: tuple[int, int]) -> Grid:
    """The tiles that are part of a model's definition."""
    assert traits.tiling is not None
    axes = []
    for length in size:
        tiles = traits.tiling.tiles(length, traits.stride)
        ends = [tile.start for tile in tiles[1:]] + [length]
        fades = [0] + [before.stop - end for before, end in zip(tiles[:-1], ends, strict=False)]
        axes.append([Span(tile, range(tile.start, end), n) for tile, end, n in zip(tiles, ends, fades, strict=True)])
    return Grid(list(product(axes[0], axes[1])), len(axes[1]))


def blended_grid(side: int, size: tuple[int, int]) -> Grid:
    """diffusers' tiled decode: tiles that overlap by a quarter, cut short at the frame's edge."""
    step = max(int(side * (1 - _OVERLAP)), 1) if max(size) > side else side
    rows, columns = (
        [Span(lines[start:][:side], lines[start:][:step], side - step if start else 0) for start in lines[::step]]
        for lines in map(range, size)
    )
    return Grid(list(product(rows, columns)), len(columns), cumulative=True)


def patch_grid(side: int, size: tuple[int, int], count: int) -> Grid:
    """`count` cores, each computed with a margin that is then cut off."""
    rows = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    cores = divide(range(size[0]), rows), divide(range(size[1]), count // rows)
    tiles = []
    for core in product(*cores):
        margin = max(int(side * _OVERLAP) // 2, min(map(len, core)) // 2)
        down, right = (
            Span(range(max(lines.start - margin, 0), min(lines.stop + margin, length)), lines)
            for lines, length in zip(core, size, strict=True)
        )
        tiles.append((down, right))
    return Grid(tiles, len(cores[1]))


def deal(weights: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's jobs: the heaviest first, each to the rank with the least so far."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for job in sorted(range(len(weights)), key=lambda job: -weights[job]):
        rank = loads.index(min(loads))
        hands[rank].append(job)
        loads[rank] += weights[job]
    return hands
