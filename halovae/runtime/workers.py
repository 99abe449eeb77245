"""Computing a stream's chunks exactly, in bands."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.delivery import Parcel
from halovae.runtime.executor import Clip, Executor
from halovae.runtime.geometry import Geometry
from halovae.traits import PartName

Gather: TypeAlias = Literal["all", "rank0", "none"]


class Worker(Protocol):
    """Holds one stream's state on this rank."""

    def reserve(self, chunk: Tensor) -> None:
        """Take all that the chunk will need. This may raise: nothing has been said to other ranks yet."""

    def compute(self, chunk: Tensor, failure: Exception | None) -> Parcel:
        """After a `failure`, keep up with the other ranks' messages but compute nothing."""

    def close(self) -> None: ...


class BandWorker:
    def __init__(self, executor: Executor, part: PartName, gather: Gather, still: bool) -> None:
        self.executor, self.part, self.gather, self.still = executor, part, gather, still
        self.clips: list[Clip] = []  # one per batch item
        self._result = torch.empty(0)

    def reserve(self, chunk: Tensor) -> None:
        executor, manifest, link = self.executor, self.executor.manifest, self.executor.link
        if not self.clips:
            scale = manifest.traits.scales(self.part)[0]
            full, across = manifest.oriented(chunk.shape[-2] // scale, chunk.shape[-1] // scale)
            geometry = Geometry(full, across, link.rank, link.size)
            plan = executor.plan(self.part, geometry, executor.tiles, self.still, len(chunk))
            self.clips.extend(executor.open(plan) for _ in chunk)
        executor.prepare(self.clips[0])
        self._result = chunk.new_empty(self._shape(link.rank))

    def _shape(self, rank: int) -> Sequence[int]:
        lines = len(self.clips[0].plan.job.geometry.share(rank))
        return (len(self.clips), *self.executor.result_shape(self.clips[0], lines)[1:])

    def compute(self, chunk: Tensor, failure: Exception | None) -> Parcel:
        ranks, dim = range(self.executor.link.size), self.executor.manifest.band_dim
        shapes, own, self._result = [self._shape(rank) for rank in ranks], self._result, torch.empty(0)
        for clip, source, result in zip(self.clips, chunk.split(1), own.split(1), strict=True):
            failure = self.executor.run(clip, source, result, failure)
        return Parcel(
            own,
            shapes,
            receivers={"all": ranks, "rank0": [0], "none": []}[self.gather],
            assemble=lambda parts: torch.cat(parts, dim) if len(parts) > 1 else parts[0],
            failure=failure,
            otherwise=own if self.gather == "none" else None,
        )

    def close(self) -> None:
        while self.clips:
            self.clips.pop().close()
