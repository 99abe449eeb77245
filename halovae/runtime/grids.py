"""Computes a request's chunks as grids of independent tiles, which the ranks share out, and blends the tiles."""

import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName
from halovae.runtime.bands import Capacity
from halovae.runtime.execution.binding import Numbers
from halovae.runtime.execution.executor import Executor
from halovae.runtime.inputs import latent_size_of
from halovae.runtime.planning.division import Division, Geometry, Grid, ItemTile, Tile
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_largest_batch
from halovae.runtime.ranks.protocol import FirstError, Gather, Gathering, ResultPieces
from halovae.runtime.timelines import Chunk, fade


@dataclass
class _TileBatch:
    """Tiles of one size that run together."""

    plan: RankPlan
    tiles: list[ItemTile]


@dataclass
class _ChunkLayout:
    """Which rank computes which tile of a chunk. A rank's piece is the results of its tiles, flat and end to end."""

    grid: Grid
    items: int
    tiles_by_rank: list[list[ItemTile]]
    programs: list[Program]  # that take a tile through the chunk's frames
    channels: int  # of the result
    scale: int  # the result's lines for each latent line

    def result_shape(self, tile: Tile) -> tuple[int, ...]:
        frames = sum(program.output_frames for program in self.programs)
        rows, columns = tile.size
        return (self.channels, frames, rows * self.scale, columns * self.scale)

    def elements(self, tiles: list[ItemTile]) -> int:
        return sum(math.prod(self.result_shape(tile)) for _, tile in tiles)

    def assemble(self, pieces: list[Tensor]) -> Tensor:
        results: dict[ItemTile, Tensor] = {}
        for tiles, piece in zip(self.tiles_by_rank, pieces, strict=True):
            start = 0
            for item_tile in tiles:
                shape = self.result_shape(item_tile.tile)
                results[item_tile] = piece.narrow(0, start, math.prod(shape)).view(shape)
                start += math.prod(shape)
        last = self.grid.tiles[-1]
        channels, length, _, _ = self.result_shape(last)
        height, width = last.rows.kept.stop * self.scale, last.columns.kept.stop * self.scale
        frames = pieces[0].new_empty(self.items, channels, length, height, width)
        for item in range(self.items):
            _stitch(self.grid, [results[ItemTile(item, tile)] for tile in self.grid.tiles], self.scale, frames[item])
        return frames


class GridRunner:
    """Takes each of this rank's tiles through all of a chunk's frames. No state outlives a chunk.

    It has the methods of a BandRunner, but for those that only a fork's caches need.
    """

    def __init__(
        self, executor: Executor, division: Division, part: PartName, gather: Gather, numbers: Mapping[str, float]
    ) -> None:
        self._executor, self._division, self._part, self._gather = executor, division, part, gather
        self._manifest, self._numbers = executor.manifest, numbers
        self._layout: _ChunkLayout  # of the chunk that was reserved last
        self._batches: list[_TileBatch] = []  # this rank's, of that chunk
        self.with_less = False

    def open(self, clips: Tensor, most: Capacity) -> Capacity:
        """Takes as many items at once as fill one batch of tiles on each rank."""
        grid = self._division.grid(latent_size_of(self._manifest.traits, self._part, clips))
        items = self._division.max_tile_batch * self._division.ranks // len(grid.tiles)
        return Capacity(min(max(items, 1), most.items), chunk_length=1)

    def reserve(self, chunk: Chunk) -> ResultPieces:
        executor, transport, traits = self._executor, self._executor.transport, self._manifest.traits
        items, _, frames, _, _ = chunk.frames.shape
        size = latent_size_of(traits, self._part, chunk.frames)
        grid = self._division.grid(size)
        layout = self._layout = _ChunkLayout(
            grid,
            items=items,
            tiles_by_rank=self._division.tiles_by_rank(grid, items),
            programs=self._manifest.parts[self._part].programs_for(frames),
            channels=traits.output_channels(self._part),
            scale=traits.output_scale(self._part),
        )
        grid_bytes = self._division.grid_bytes(self._part, size, items)
        self._batches = []
        for tile_size, tiles in groupby(layout.tiles_by_rank[transport.rank], lambda item_tile: item_tile.tile.size):
            self._batches += self._plan_batches(tile_size, list(tiles), grid_bytes)
        if self._batches:
            with closing(executor.open(self._batches[0].plan)) as state:  # the first batch is the largest
                executor.prepare(state, layout.programs[0])

        shapes = [(layout.elements(tiles),) for tiles in layout.tiles_by_rank]
        # With gather="none", every rank still needs the tiles around its share, to blend them.
        receivers = [0] if self._gather == "rank0" else range(transport.size)
        assemble = partial(self._assemble_own_share, layout, size) if self._gather == "none" else layout.assemble
        own = torch.empty(shapes[transport.rank], dtype=executor.dtypes[self._part], device=executor.device)
        return ResultPieces(own, shapes, receivers, assemble)

    def graph_checksum(self) -> int:
        return 0  # tiles exchange nothing

    def compute(self, chunk: Chunk, gathering: Gathering, errors: FirstError) -> None:
        start = 0
        for batch in self._batches:  # tiles exchange nothing, so after an error no rank is waiting for the rest
            elements = self._layout.elements(batch.tiles)
            flat_result = gathering.own.narrow(0, start, elements)
            errors.attempt(self._run_batch, batch, chunk.frames, flat_result, gathering.not_finite, errors)
            start += elements

    def close(self) -> None:
        self._batches = []

    def _plan_batches(self, tile_size: tuple[int, int], tiles: list[ItemTile], grid_bytes: int) -> list[_TileBatch]:
        """Divides tiles of one size into batches that are as large as the engines and the memory allow."""
        batch = self._division.max_tile_batch
        batches: list[_TileBatch] = []
        while tiles:
            geometry = self._division.tile_geometry(tile_size, min(batch, len(tiles)), grid_bytes)
            plan = plan_largest_batch(geometry, self._plan)
            if self.with_less and not batches:
                plan = self._plan(replace(geometry, batch=max(plan.geometry.batch // 2, 1)), with_less=True)
            batch = plan.geometry.batch
            batches.append(_TileBatch(plan, tiles[:batch]))
            tiles = tiles[batch:]
        return batches

    def _plan(self, geometry: Geometry, with_less: bool = False) -> RankPlan:
        request = self._executor.plan_request(self._part, geometry, still=len(self._layout.programs) == 1)
        return self._executor.plan(request, self._division.bands_per_rank, with_less=with_less)

    def _run_batch(
        self, batch: _TileBatch, chunk: Tensor, flat_result: Tensor, not_finite: Tensor, errors: FirstError
    ) -> None:
        scale, programs = self._manifest.traits.input_scale(self._part), self._layout.programs
        source = torch.stack(
            [
                chunk[item, ..., _scaled(tile.rows.read, scale), _scaled(tile.columns.read, scale)]
                for item, tile in batch.tiles
            ]
        )
        result = flat_result.view(len(batch.tiles), *self._layout.result_shape(batch.tiles[0].tile))
        inputs = source.split([program.input_frames for program in programs], dim=2)
        outputs = result.split([program.output_frames for program in programs], dim=2)
        with closing(self._executor.open(batch.plan)) as state:
            for program, frames_in, frames_out in zip(programs, inputs, outputs, strict=True):
                numbers = Numbers(state.steps_done, given=self._numbers)
                self._executor.run(state, program, frames_in, frames_out, not_finite, numbers, errors)

    def _assemble_own_share(self, layout: _ChunkLayout, size: tuple[int, int], pieces: list[Tensor]) -> Tensor:
        share = self._division.frame_geometry(size, self._executor.transport.rank).own_share
        frames = layout.assemble(pieces)
        return frames.narrow(self._manifest.band_dim, share.start * layout.scale, len(share) * layout.scale)


def _stitch(grid: Grid, results: list[Tensor], scale: int, frames: Tensor) -> None:
    """Fills the whole `frames`. `results` has a tensor for each tile, with `scale` lines for each latent line."""
    for index, tile in enumerate(grid.tiles):
        result = results[index]
        if tile.rows.fade:
            result = fade(results[index - grid.tiles_per_row], result, -2, tile.rows.fade * scale)
        if tile.columns.fade:
            result = fade(results[index - 1], result, -1, tile.columns.fade * scale)
        if grid.cumulative:
            results[index] = result
        kept_rows = _scaled(tile.rows.kept, scale, origin=tile.rows.read.start)
        kept_columns = _scaled(tile.columns.kept, scale, origin=tile.columns.read.start)
        kept = result[..., kept_rows, kept_columns]
        frames[..., _scaled(tile.rows.kept, scale), _scaled(tile.columns.kept, scale)] = kept


def _scaled(lines: range, scale: int, origin: int = 0) -> slice:
    """Returns the slice that holds these latent lines, in a tensor that starts at the latent line `origin`."""
    return slice((lines.start - origin) * scale, (lines.stop - origin) * scale)
