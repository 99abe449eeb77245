"""Computing a stream's chunks exactly, in bands."""

from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.execution.executor import Clip, Executor
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.ranks.gathering import Parcel

Gather: TypeAlias = Literal["all", "rank0", "none"]


class Worker(Protocol):
    """Holds one stream's state on this rank."""

    def reserve(self, chunk: Tensor) -> Parcel:
        """Take all that the chunk will need. This may raise: nothing has been said to other ranks yet."""

    def compute(self, chunk: Tensor, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        """Fill the parcel's `own`, and return any error. After a `failure`, only keep up with other ranks' messages."""

    def close(self) -> None: ...


class BandWorker:
    def __init__(self, executor: Executor, part: PartName, gather: Gather, still: bool) -> None:
        self.executor, self.part, self.gather, self.still = executor, part, gather, still
        self.clips: list[Clip] = []  # one per batch item

    def reserve(self, chunk: Tensor) -> Parcel:
        executor, manifest, link = self.executor, self.executor.manifest, self.executor.link
        if not self.clips:
            scale = manifest.traits.input_scale(self.part)
            full, across = manifest.oriented(chunk.shape[-2] // scale, chunk.shape[-1] // scale)
            geometry = Geometry(full, across, link.rank, link.size)
            plan = executor.plan(self.part, geometry, executor.tiles, self.still, len(chunk))
            self.clips.extend(executor.open(plan) for _ in chunk)
        executor.prepare(self.clips[0])
        shares = map(self.clips[0].plan.job.geometry.share, range(link.size))
        shapes = [(len(chunk), *executor.result_shape(self.clips[0], len(share))[1:]) for share in shares]
        own = chunk.new_empty(shapes[link.rank])
        return Parcel(
            own,
            shapes,
            receivers=range({"all": link.size, "rank0": 1, "none": 0}[self.gather]),
            assemble=lambda parts: torch.cat(parts, manifest.band_dim) if len(parts) > 1 else parts[0],
            otherwise=own if self.gather == "none" else None,
        )

    def compute(self, chunk: Tensor, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        for clip, source, result in zip(self.clips, chunk.split(1), own.split(1), strict=True):
            failure = self.executor.run(clip, source, result, not_finite, failure)
        return failure

    def close(self) -> None:
        while self.clips:
            self.clips.pop().close()
