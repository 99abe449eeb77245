"""How a request is divided among the ranks: into bands that exchange halos, or into a grid of independent tiles.

Requests, engine builds and estimates all ask this module, so they cannot disagree about what a rank runs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from halovae.bundle.dtypes import item_bytes
from halovae.bundle.manifest import Manifest
from halovae.bundle.traits import PartName
from halovae.errors import InputError, check_choice
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.grids import Grid, Tile, blended_grid, model_grid, patch_grid

STRATEGIES = ("exact", "tile", "patch")
MAX_TILE_BATCH = 4


class ItemTile(NamedTuple):
    """One tile of one batch item."""

    item: int
    tile: Tile


@dataclass(frozen=True)
class Division:
    """The fields are the caller's options. Every `size` is a frame's latent rows and columns."""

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
        """None leaves the number to the planner. The patch strategy spends `tiles` on its grid instead."""
        return None if self.strategy == "patch" else self.tiles

    @property
    def max_tile_batch(self) -> int:
        """A model's own tiles are small. Those of a strategy are as large as memory allows, and run one by one."""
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
        # A stream gathers one chunk while it stitches the one before. The caller has an earlier result, and may want
        # the new one as uint8. A window also fades in from the window before it.
        results = 2 * gathered + blended + (3 if traits.windows is None else 4) * frames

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
