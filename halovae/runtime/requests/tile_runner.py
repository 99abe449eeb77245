"""Computing a chunk as independent tiles, dealt out to the ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.errors import MemoryLimitError
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.grids import Grid, Span, deal, scaled
from halovae.runtime.planning.planner import Plan
from halovae.runtime.ranks.gathering import Parcel
from halovae.runtime.requests.band_runner import Gather

MAX_BATCH = 4


def largest_batch(most: int, plan: Callable[[int], Plan]) -> Plan:
    """The plan of as many jobs at once as fit."""
    try:
        return plan(most)
    except MemoryLimitError:
        if most == 1:
            raise
        return largest_batch(most // 2, plan)


class JobWorker:
    """A job is one tile of one batch item, through all of the chunk's frames. No state outlives a chunk."""

    def __init__(
        self,
        executor: Executor,
        part: PartName,
        gather: Gather,
        grid: Callable[[tuple[int, int]], Grid],
        tiles: int | None,
    ) -> None:
        self.executor, self.part, self.gather, self.make_grid, self.tiles = executor, part, gather, grid, tiles
        self.manifest = executor.manifest
        self.inward, self.outward = self.manifest.traits.input_scale(part), self.manifest.traits.output_scale(part)
        # Of the chunk at hand:
        self.jobs: list[tuple[int, tuple[Span, Span]]] = []  # batch item and tile
        self.shapes: list[tuple[int, ...]] = []  # of each job's result
        self.steps: list[tuple[int, int]] = []  # frames into and out of each program that a job runs
        self.batches: list[tuple[Plan, list[int]]] = []  # this rank's jobs

    def reserve(self, chunk: Tensor) -> Parcel:
        link, part, dim = self.executor.link, self.manifest.parts[self.part], self.manifest.band_dim
        size = (chunk.shape[-2] // self.inward, chunk.shape[-1] // self.inward)
        grid = self.make_grid(size)
        self.jobs = [(item, tile) for item in range(len(chunk)) for tile in grid.tiles]
        sides = [(len(down.read), len(right.read)) for _, (down, right) in self.jobs]
        hands = deal([rows * columns for rows, columns in sides], link.size)

        self.steps = [part.program(0).frames]
        while sum(frames for frames, _ in self.steps) < chunk.shape[2]:
            self.steps.append(part.program(len(self.steps)).frames)
        frames, channels = sum(frames for _, frames in self.steps), self.manifest.traits.output_channels(self.part)
        shapes = self.shapes = [(channels, frames, *(n * self.outward for n in side)) for side in sides]
        runs = groupby(hands[link.rank], sides.__getitem__)
        self.batches = [batch for side, run in runs for batch in self._batches(side, list(run))]
        if self.batches:  # the first is the largest
            with closing(self.executor.open(self.batches[0][0])) as clip:
                self.executor.prepare(clip)
        band = Geometry(size[dim], 0, link.rank, link.size).own if self.gather == "none" else range(size[dim])

        def assemble(parts: list[Tensor]) -> Tensor:
            tiles: dict[int, Tensor] = {}
            for hand, flat in zip(hands, parts, strict=True):
                pieces = flat.split([math.prod(shapes[job]) for job in hand] or [0])
                tiles |= {job: piece.view(shapes[job]) for job, piece in zip(hand, pieces, strict=False)}
            count = len(grid.tiles)
            items = [[tiles[job] for job in range(first, first + count)] for first in range(0, len(tiles), count)]
            whole = torch.stack([grid.stitch(item, self.outward) for item in items])
            return whole.narrow(dim, band.start * self.outward, len(band) * self.outward)

        counts = [(sum(math.prod(shapes[job]) for job in hand),) for hand in hands]
        receivers = [0] if self.gather == "rank0" else range(link.size)  # blending needs the neighbours' tiles
        return Parcel(chunk.new_empty(counts[link.rank]), counts, receivers, assemble)

    def _batches(self, side: tuple[int, int], jobs: list[int]) -> Iterator[tuple[Plan, list[int]]]:
        lines = self.manifest.oriented(*side)

        def plan(batch: int) -> Plan:
            return self.executor.plan(self.part, Geometry(*lines, batch=batch), self.tiles, still=len(self.steps) == 1)

        limits = self.executor.backend.limits(self.part, Geometry(*lines))
        most = 1 if self.manifest.traits.windows is None else limits.batch if limits else MAX_BATCH
        while jobs:
            chosen = largest_batch(min(most, len(jobs)), plan)
            most = chosen.job.geometry.batch
            yield chosen, jobs[:most]
            jobs = jobs[most:]

    def compute(self, chunk: Tensor, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        results = own.split([len(jobs) * math.prod(self.shapes[jobs[0]]) for _, jobs in self.batches] or [0])
        for (plan, jobs), result in zip(self.batches, results, strict=False):
            try:
                tiles = result.view(len(jobs), *self.shapes[jobs[0]])
                failure = failure or self._run(plan, jobs, chunk, tiles, not_finite)
            except Exception as error:
                failure = explained(error, self.executor.device)
        return failure

    def _run(self, plan: Plan, jobs: list[int], chunk: Tensor, result: Tensor, not_finite: Tensor) -> Exception | None:
        tiles = [self.jobs[job] for job in jobs]
        source = torch.stack(
            [chunk[i, ..., scaled(a.read, self.inward), scaled(b.read, self.inward)] for i, (a, b) in tiles]
        )
        inputs, outputs = (
            x.split(lengths, dim=2) for x, lengths in zip((source, result), zip(*self.steps, strict=True), strict=True)
        )
        failure = None
        with closing(self.executor.open(plan)) as clip:
            for frames, target in zip(inputs, outputs, strict=True):
                failure = self.executor.run(clip, frames, target, not_finite, failure)
        return failure

    def close(self) -> None:
        self.batches = []
