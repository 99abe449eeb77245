"""Computes a stream's chunks exactly, in bands that exchange halos."""

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.state import StreamState
from halovae.runtime.planning.division import Division
from halovae.runtime.ranks.gathering import Gather, ResultPieces
from halovae.runtime.requests.inputs import latent_size_of


class BandRunner:
    """A ChunkRunner whose piece of each result is this rank's share of the lines."""

    def __init__(self, executor: Executor, division: Division, part: PartName, gather: Gather, still: bool) -> None:
        self._executor, self._division, self._part, self._gather, self._still = executor, division, part, gather, still
        self._states: list[StreamState] = []  # one for each batch item

    def reserve(self, chunk: Tensor) -> ResultPieces:
        if not self._states:
            self._open(chunk)
        state, link = self._states[0], self._executor.link  # all items have the same plan
        self._executor.prepare(state)
        shares = [state.plan.geometry.share(rank) for rank in range(link.size)]
        shapes = [(len(chunk), *state.result_shape(len(share))) for share in shares]
        receivers = {"all": range(link.size), "rank0": [0], "none": []}[self._gather]
        own = chunk.new_empty(shapes[link.rank])
        return ResultPieces(own, shapes, receivers, self._join_shares, keeps_own=self._gather == "none")

    def compute(self, chunk: Tensor, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        for state, source, result in zip(self._states, chunk.split(1), own.split(1), strict=True):
            failure = self._executor.run(state, source, result, not_finite, failure)
        return failure

    def close(self) -> None:
        while self._states:
            self._states.pop().close()

    def _open(self, chunk: Tensor) -> None:
        executor = self._executor
        size = latent_size_of(executor.manifest.traits, self._part, chunk)
        geometry = self._division.frame_geometry(size, executor.link.rank)
        request = executor.plan_request(self._part, geometry, self._still, streams=len(chunk))
        plan = executor.plan(request, self._division.bands_per_rank)
        for _ in range(len(chunk)):
            self._states.append(executor.open(plan))

    def _join_shares(self, shares: list[Tensor]) -> Tensor:
        if len(shares) == 1:
            return shares[0]
        return torch.cat(shares, self._executor.manifest.band_dim)
