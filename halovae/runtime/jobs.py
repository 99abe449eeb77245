"""Computing a chunk as independent tiles, dealt out to the ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import groupby

import torch
from torch import Tensor

from halovae.errors import MemoryLimitError
from halovae.runtime.delivery import Parcel
from halovae.runtime.executor import Executor, explained
from halovae.runtime.geometry import Geometry
from halovae.runtime.grids import Grid, deal, scaled
from halovae.runtime.planner import Plan
from halovae.runtime.workers import Gather
from halovae.traits import PartName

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
        self.inward, self.outward = self.manifest.traits.scales(part)

    def reserve(self, chunk: Tensor) -> None:
        link, part = self.executor.link, self.manifest.parts[self.part]
        self.size = (chunk.shape[-2] // self.inward, chunk.shape[-1] // self.inward)
        self.grid = self.make_grid(self.size)
        self.jobs = [(item, tile) for item in range(len(chunk)) for tile in self.grid.tiles]
        sides = [(len(down.read), len(right.read)) for _, (down, right) in self.jobs]
        self.hands = deal([rows * columns for rows, columns in sides], link.size)

        self.steps = [part.program(0).frames]  # frames into and out of each program that a job runs
        while sum(frames for frames, _ in self.steps) < chunk.shape[2]:
            self.steps.append(part.program(len(self.steps)).frames)
        frames, channels = sum(frames for _, frames in self.steps), self.manifest.traits.channels(self.part)[1]
        self.shapes = [(channels, frames, rows * self.outward, columns * self.outward) for rows, columns in sides]
        self.counts = [sum(math.prod(self.shapes[job]) for job in hand) for hand in self.hands]
        self.batches = [
            batch
            for side, run in groupby(self.hands[link.rank], sides.__getitem__)
            for batch in self._batches(side, list(run))
        ]
        self.own = chunk.new_empty(self.counts[link.rank])
        if self.batches:  # the first is the largest
            with closing(self.executor.open(self.batches[0][0])) as clip:
                self.executor.prepare(clip)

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

    def compute(self, chunk: Tensor, failure: Exception | None) -> Parcel:
        link, own = self.executor.link, self.own
        results = own.split([len(jobs) * math.prod(self.shapes[jobs[0]]) for _, jobs in self.batches] or [0])
        for (plan, jobs), result in zip(self.batches, results, strict=False):
            try:
                failure = failure or self._run(plan, jobs, chunk, result.view(len(jobs), *self.shapes[jobs[0]]))
            except Exception as error:
                failure = explained(error, self.executor.device)
        grid, hands, shapes, dim = self.grid, self.hands, self.shapes, self.manifest.band_dim
        band = Geometry(self.size[dim], 0, link.rank, link.size).own if self.gather == "none" else range(self.size[dim])

        def assemble(parts: list[Tensor]) -> Tensor:
            tiles: dict[int, Tensor] = {}
            for hand, part in zip(hands, parts, strict=True):
                pieces = part.split([math.prod(shapes[job]) for job in hand] or [0])
                tiles |= {job: piece.view(shapes[job]) for job, piece in zip(hand, pieces, strict=False)}
            count = len(grid.tiles)
            items = [[tiles[job] for job in range(first, first + count)] for first in range(0, len(tiles), count)]
            whole = torch.stack([grid.stitch(item, self.outward) for item in items])
            return whole.narrow(dim, band.start * self.outward, len(band) * self.outward)

        receivers = [0] if self.gather == "rank0" else range(link.size)  # blending needs the neighbours' tiles
        return Parcel(own, [(count,) for count in self.counts], receivers, assemble, failure)

    def _run(self, plan: Plan, jobs: list[int], chunk: Tensor, result: Tensor) -> Exception | None:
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
                failure = self.executor.run(clip, frames, target, failure)
        return failure

    def close(self) -> None:
        self.own, self.batches = torch.empty(0), []
