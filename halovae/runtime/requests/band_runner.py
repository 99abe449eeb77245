"""Computes a request's chunks exactly, in bands that exchange halos."""

import torch
from torch import Tensor

from halovae.bundle.traits import PartName
from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.execution.memory import StreamState
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.planner import larger_requests
from halovae.runtime.ranks.gathering import Gather, ResultPieces
from halovae.runtime.requests.chunk_runner import Capacity
from halovae.runtime.requests.flat_buffer import FlatBuffer
from halovae.runtime.requests.frames import FrameFormat
from halovae.runtime.requests.inputs import latent_size_of
from halovae.runtime.requests.timeline import Chunk

# The pixels, in all frames and items, of the largest chunk that is worth making of a batch.
_BATCH_PIXELS = 8 * 1024 * 1024
_BATCH_PIXELS_ON_A_CPU = 8 * 256 * 256


class BandRunner:
    """A ChunkRunner whose piece of each result is this rank's share of the lines."""

    def __init__(
        self,
        executor: Executor,
        division: Division,
        part: PartName,
        gather: Gather,
        is_stream: bool,
        frame_format: FrameFormat | None,
        timestep: float,
    ) -> None:
        """With a `frame_format`, each rank converts its piece to bytes before it is gathered."""
        self._executor, self._division, self._part, self._gather = executor, division, part, gather
        self._is_stream, self._frame_format, self._timestep = is_stream, frame_format, timestep
        self._pixels = FlatBuffer(executor.dtypes[part], executor.device)  # the floats that a piece of bytes is made of
        self._states: list[StreamState] = []  # a stream has one for each item, and whole clips have one for all
        self._with_less = False

    def open(self, clips: Tensor, most: Capacity) -> Capacity:
        executor, manifest = self._executor, self._executor.manifest
        size = latent_size_of(manifest.traits, self._part, clips)
        longest = min(most.chunk_length, executor.longest_chunk)
        if self._is_stream:
            geometry = self._division.frame_geometry(size, executor.link.rank)
            request = executor.plan_request(self._part, geometry, still=False, streams=len(clips))
            larger = larger_requests(manifest, request, longest)
        else:
            frames, part = clips.shape[2], manifest.parts[self._part]
            latent_frames = manifest.traits.covered_latent_frames(self._part, frames)
            geometry = self._division.frame_geometry(size, executor.link.rank, latent_frames)
            request = executor.plan_request(self._part, geometry, still=frames == 1)
            most_pixels = _BATCH_PIXELS_ON_A_CPU if executor.device.type == "cpu" else _BATCH_PIXELS
            larger = larger_requests(manifest, request, part.longest_chunk(frames, longest), most.items, most_pixels)
        bands = self._division.bands_per_rank
        plan = executor.plan(request, bands, larger, stays_open=self._is_stream, with_less=self._with_less)
        for _ in range(request.streams):
            self._states.append(executor.open(plan))
        return Capacity(request.streams * plan.geometry.batch, plan.request.chunk_length)

    def reserve(self, chunk: Chunk) -> ResultPieces:
        assert chunk.program is not None
        executor, state = self._executor, self._states[0]  # all have the same plan
        executor.resume(state.plan)
        executor.prepare(state, chunk.program)
        link = executor.link
        shares = [state.plan.geometry.share(rank) for rank in range(link.size)]
        shapes = [(len(chunk.frames), *state.result_shape(chunk.program, len(share))) for share in shares]
        receivers = {"all": range(link.size), "rank0": [0], "none": []}[self._gather]
        dtype = executor.dtypes[self._part]
        if self._frame_format is not None:
            self._pixels.reserve(shapes[link.rank])
            shapes, dtype = [self._frame_format.shape_of(shape) for shape in shapes], torch.uint8
        own = torch.empty(shapes[link.rank], dtype=dtype, device=executor.device)
        return ResultPieces(own, shapes, receivers, self._join_shares, keeps_own=self._gather == "none")

    def graph_count(self) -> int:
        graphs = self._executor.graphs
        return 0 if graphs is None else sum(graphs.count(state) for state in self._states)

    def compute(self, chunk: Chunk, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        if self._frame_format is None:
            return self._run(chunk, own, not_finite, failure)
        assert chunk.program is not None
        state = self._states[0]
        shape = (len(own), *state.result_shape(chunk.program, len(state.plan.geometry.own_share)))
        pixels = self._pixels.view(shape)
        failure = self._run(chunk, pixels, not_finite, failure)
        try:
            self._frame_format.write_frames(pixels, own)
        except Exception as error:
            return failure or explained(error, self._executor.device)
        return failure

    def _run(self, chunk: Chunk, pixels: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        assert chunk.program is not None
        items = self._states[0].plan.geometry.batch
        for state, source, result in zip(self._states, chunk.frames.split(items), pixels.split(items), strict=True):
            failure = self._executor.run(
                state, chunk.program, source, result, not_finite, failure, chunk.flush, self._timestep
            )
        return failure

    def restart(self) -> None:
        for state in self._states:
            state.restart()

    def use_less_memory(self) -> None:
        self.close()
        self._with_less = True

    def close(self) -> None:
        self._pixels.release()
        while self._states:
            self._states.pop().close()

    def _join_shares(self, shares: list[Tensor]) -> Tensor:
        has_colours_last = self._frame_format is not None
        band_dim = self._executor.manifest.band_dim - (1 if has_colours_last else 0)
        joined = shares[0] if len(shares) == 1 else torch.cat(shares, band_dim)
        return joined.movedim(-1, 1) if has_colours_last else joined
