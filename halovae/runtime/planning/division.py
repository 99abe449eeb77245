"""How a request is divided among the ranks: into bands that exchange halos, or into a grid of independent tiles.

Requests, engine builds and estimates all ask this module, so they cannot disagree about what a rank runs.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product, starmap
from typing import Literal, NamedTuple, TypeAlias

from halovae._util.quantities import ceil_div
from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import Manifest, Sizes
from halovae.bundle.traits import PartName, Tiling
from halovae.errors import InputError, check_choice

MAX_SIDE = 16384  # pixels
_OVERLAP = 0.25  # of a tile's side, as in diffusers
STRATEGIES = ("exact", "tile", "patch")
MAX_TILE_BATCH = 4

# How many of a chunk's results `runtime/grids.py` holds at once. These must change as that code does.
_GRIDS_GATHERED = 2  # a stream gathers one chunk's tiles while it stitches the one before
_GRIDS_STITCHED = 3  # the new frames, their copy as uint8, and the caller's earlier result
_WINDOWS_STITCHED = 4  # also the window before, which the new one fades in from


# Bands


def divide(lines: range, count: int) -> list[range]:
    """Divides `lines` into at most `count` ranges, none of them empty, as evenly as it can."""
    count = min(count, len(lines))
    if count == 0:
        return []
    borders = [lines.start + index * len(lines) // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(borders)]


@dataclass(frozen=True)
class Geometry:
    """A frame, as one rank sees it."""

    full: int  # the frame's lines along the axis that bands divide
    across: int  # the length of each line
    rank: int = 0
    ranks: int = 1
    batch: int = 1  # items that run together: clips, stills or tiles
    grid_bytes: int = 0  # if it is a tile: the whole frames that it is cut from and stitched into
    frames: int = 1  # the latent frames that stores have room for

    @cached_property
    def shares(self) -> list[range]:
        """The lines of each rank that has any. With more ranks than lines, the last ranks have none."""
        return divide(range(self.full), self.ranks)

    def share(self, rank: int) -> range:
        return self.shares[rank] if rank < len(self.shares) else range(self.full, self.full)

    @property
    def own_share(self) -> range:
        return self.share(self.rank)

    def bands(self, bands_per_rank: int) -> list[range]:
        """Returns this rank's bands."""
        return divide(self.own_share, bands_per_rank)

    def sizes(self, manifest: Manifest, lines: int) -> Sizes:
        """Returns the values of the manifest's symbols for a band of `lines`."""
        return manifest.sizes(lines, self.across, self.full, self.batch, self.frames)


def check_size(manifest: Manifest, part: PartName, height: int, width: int) -> None:
    """Raises InputError unless the part can run on frames of this many pixels."""
    stride = manifest.traits.stride
    min_side = stride * manifest.parts[part].min_side
    if height % stride or width % stride:
        raise InputError(f"height and width must be multiples of {stride}, found {height}x{width}; pad or crop")
    if min(height, width) < min_side or max(height, width) > MAX_SIDE:
        raise InputError(f"{height}x{width} pixels is beyond the limits of {min_side} to {MAX_SIDE} a side")


# Where a stream's caches are between two chunks:
#   in-place     in a bank on the device, which the stages read and write directly
#   alternating  likewise, but in two banks that take turns, so that the addresses repeat (for CUDA graphs)
#   copied       in one bank on the device; stages work on copies (for CUDA graphs, if two banks do not fit)
#   host         in a bank in pinned host memory; stages work on copies
#   dropped      nowhere, because no chunk follows
CachePlace: TypeAlias = Literal["in-place", "alternating", "copied", "host", "dropped"]


@dataclass(frozen=True)
class Arrangement:
    """How a rank runs its share: in how many bands, and where it keeps what they leave."""

    bands_per_rank: int
    slice_lines: int  # the most lines that a sliced stage, such as attention, takes in one call
    caches: CachePlace = "in-place"
    offload_activations: bool = False  # a band keeps its activations on the host while the other bands run
    joined: bool = False  # a stage may leave some of its work to the next, which takes more scratch

    @property
    def stages_use_bank(self) -> bool:
        """Whether stages read and write the caches where they are kept."""
        return self.caches in ("in-place", "alternating")

    @property
    def stages_copy_caches(self) -> bool:
        return self.caches in ("copied", "host")

    @property
    def is_resident(self) -> bool:
        return self.caches != "host" and not self.offload_activations

    def slices(self, band: range) -> list[range]:
        """Returns the lines of each call of a sliced stage."""
        return divide(band, ceil_div(len(band), self.slice_lines))

    def __str__(self) -> str:
        """Users know the bands of one rank as its tiles."""
        tiles = "1 tile" if self.bands_per_rank == 1 else f"{self.bands_per_rank} tiles"
        offloaded = []
        if self.caches == "host":
            offloaded.append("caches")
        if self.offload_activations:
            offloaded.append("waiting activations")
        if not offloaded:
            return f"{tiles}, all resident"
        return f"{tiles}, {' and '.join(offloaded)} on the host"


# Grids of tiles


@dataclass(frozen=True)
class TileSpan:
    """A tile along one axis."""

    read: range  # the lines that are computed
    kept: range  # those of them that go into the result
    fade: int = 0  # this many of its first lines fade in from the previous tile's last


@dataclass(frozen=True)
class Tile:
    rows: TileSpan
    columns: TileSpan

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
    return Grid(list(starmap(Tile, product(rows, columns))), len(columns))


def _model_spans(tiles: list[range]) -> list[TileSpan]:
    """Returns spans that are kept until the next one starts, and fade in over all they share with the one before."""
    kept = [range(tile.start, following.start) for tile, following in pairwise(tiles)]
    fades = [previous.stop - tile.start for previous, tile in pairwise(tiles)]
    return list(map(TileSpan, tiles, [*kept, tiles[-1]], [0, *fades]))


def blended_grid(side: int, size: tuple[int, int]) -> Grid:
    """Returns the tiles of diffusers' tiled decode: they overlap by a quarter, and end at the frame's edge."""
    fits_one_tile = max(size) <= side
    step = side if fits_one_tile else max(int(side * (1 - _OVERLAP)), 1)
    rows, columns = (_blended_spans(length, side, step) for length in size)
    return Grid(list(starmap(Tile, product(rows, columns))), len(columns), cumulative=True)


def _blended_spans(length: int, side: int, step: int) -> list[TileSpan]:
    spans = []
    for start in range(0, length, step):
        read = range(start, min(start + side, length))
        kept = range(start, min(start + step, length))
        spans.append(TileSpan(read, kept, fade=side - step if start > 0 else 0))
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


def _with_margin(kept: range, margin: int, length: int) -> TileSpan:
    return TileSpan(range(max(kept.start - margin, 0), min(kept.stop + margin, length)), kept)


# What each rank runs


class ItemTile(NamedTuple):
    """One tile of one batch item."""

    item: int
    tile: Tile


@dataclass(frozen=True)
class Division:
    """Says what each rank runs, given the caller's options. Every `size` is a frame's latent rows and columns."""

    manifest: Manifest
    strategy: str = "exact"
    ranks: int = 1
    tiles: int | None = None

    def __post_init__(self) -> None:
        traits = self.manifest.traits
        check_choice("strategy", self.strategy, STRATEGIES)
        if self.strategy != "exact" and traits.sample_size is None:
            raise InputError(f"the {self.strategy} strategy is for image VAEs; {traits.title} runs with the exact one")
        banded = all(part.banded for part in self.manifest.parts.values())
        if not banded and not self.uses_grid and self._pieces > 1:
            raise InputError(
                "a bundle exported with --whole runs as one band; export it without, to use tiles or ranks"
            )

    @property
    def uses_grid(self) -> bool:
        return self.manifest.traits.tiling is not None or self.strategy != "exact"

    @property
    def bands_per_rank(self) -> int | None:
        """The bands asked for, or None for the planner's choice. The patch strategy spends `tiles` on its grid."""
        return None if self.strategy == "patch" else self.tiles

    @property
    def max_tile_batch(self) -> int:
        """The most tiles that run together. A model's own are small; a strategy's are as large as memory allows."""
        return 1 if self.manifest.traits.tiling is None else MAX_TILE_BATCH

    @property
    def _pieces(self) -> int:
        return self.ranks * (self.tiles or 1)

    def frame_geometry(self, size: tuple[int, int], rank: int, latent_frames: int | None = None) -> Geometry:
        """Returns a frame that the ranks share in bands, as `rank` sees it, in a clip of this length or of any."""
        full, across = self.manifest.oriented(*size)
        return Geometry(full, across, rank, self.ranks, frames=self.manifest.traits.frames_to_keep(latent_frames))

    def tile_geometry(self, size: tuple[int, int], batch: int, grid_bytes: int = 0) -> Geometry:
        """Returns a batch of tiles of this size, which one rank computes alone."""
        full, across = self.manifest.oriented(*size)
        return Geometry(full, across, batch=batch, grid_bytes=grid_bytes)

    def grid(self, size: tuple[int, int]) -> Grid:
        traits = self.manifest.traits
        if traits.tiling is not None:
            return model_grid(traits.tiling, traits.stride, size)
        assert traits.sample_size is not None
        side = max(traits.sample_size // traits.stride, 1)
        if self.strategy == "tile":
            return blended_grid(side, size)
        return patch_grid(side, size, self._pieces)

    def tiles_by_rank(self, grid: Grid, items: int) -> list[list[ItemTile]]:
        """Returns each rank's tiles, the largest first."""
        tiles = [ItemTile(item, tile) for item in range(items) for tile in grid.tiles]
        areas = [math.prod(tile.size) for _, tile in tiles]
        return [[tiles[index] for index in indices] for indices in balance(areas, self.ranks)]

    def grid_bytes(self, part: PartName, size: tuple[int, int], items: int) -> int:
        """Returns what a rank holds of a grid's longest chunk, besides the batch of tiles that it is computing."""
        traits, grid = self.manifest.traits, self.grid(size)
        input_frames = 1
        if traits.windows is not None:
            input_frames = traits.windows.frames if part == "encoder" else traits.windows.span
        output_frames = sum(program.output_frames for program in self.manifest.parts[part].programs_for(input_frames))

        # These are areas, in latent pixels.
        frames = items * math.prod(size)
        by_rank = [sum(math.prod(tile.size) for _, tile in tiles) for tiles in self.tiles_by_rank(grid, items)]
        gathered = sum(by_rank) + (self.ranks - 1) * max(by_rank)  # every tile's result, and the copies to send
        blended = sum(by_rank) if grid.cumulative else 0
        stitched = _GRIDS_STITCHED if traits.windows is None else _WINDOWS_STITCHED
        results = _GRIDS_GATHERED * gathered + blended + stitched * frames

        inputs = frames * input_frames * traits.input_channels(part) * traits.input_scale(part) ** 2
        outputs = results * output_frames * traits.output_channels(part) * traits.output_scale(part) ** 2
        return (inputs + outputs) * item_bytes(self.manifest.parts[part].dtype)

    def busiest_geometry(self, size: tuple[int, int]) -> Geometry:
        """Returns the most that any rank runs at once. Engines and memory that suffice for it suffice for all ranks."""
        if not self.uses_grid:
            by_rank = [self.frame_geometry(size, rank) for rank in range(self.ranks)]
            return max(by_rank, key=lambda geometry: (len(geometry.own_share), geometry.rank))
        grid = self.grid(size)
        rows = max(len(tile.rows.read) for tile in grid.tiles)
        columns = max(len(tile.columns.read) for tile in grid.tiles)
        most_tiles = max(len(tiles) for tiles in self.tiles_by_rank(grid, items=1))
        return self.tile_geometry((rows, columns), min(most_tiles, self.max_tile_batch))


def balance(costs: list[int], ranks: int) -> list[list[int]]:
    """Returns the indices that each rank takes. The greatest cost goes first, to the rank that has least so far."""
    indices_by_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        indices_by_rank[rank].append(index)
        loads[rank] += costs[index]
    return indices_by_rank
