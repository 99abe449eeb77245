"""Computes a request's chunks exactly, in bands that exchange halos."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halovae.bundle.manifest import Program
from halovae.bundle.traits import PartName
from halovae.runtime.execution.binding import Numbers
from halovae.runtime.execution.executor import Executor
from halovae.runtime.execution.memory import ClipState, FlatBuffer
from halovae.runtime.inputs import latent_size_of
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import ANY_LENGTH, larger_requests
from halovae.runtime.ranks.protocol import FirstError, Gather, Gathering, ResultPieces
from halovae.runtime.tensors import FrameFormat
from halovae.runtime.timelines import Chunk, segment_programs

# The pixels, in all frames and items, of the largest chunk that is worth making of a batch.
_BATCH_PIXELS = 8 * 1024 * 1024
_BATCH_PIXELS_ON_A_CPU = 8 * 256 * 256


class Capacity(NamedTuple):
    """How much a rank can do at once. Ranks have their own memory, so they compare, and all take the least."""

    items: int  # of a batch
    chunk_length: int = ANY_LENGTH  # in steps


class BandRunner:
    """Computes this rank's share of the lines of each chunk. A GridRunner is the other kind of runner."""

    def __init__(
        self,
        executor: Executor,
        division: Division,
        part: PartName,
        gather: Gather,
        numbers: Mapping[str, float],
        is_stream: bool,
        frame_format: FrameFormat | None,
    ) -> None:
        """With a `frame_format`, each rank converts its piece to bytes before it is gathered."""
        self._executor, self._division, self._part, self._gather = executor, division, part, gather
        self._numbers, self._is_stream, self._frame_format = numbers, is_stream, frame_format
        self._pixels = FlatBuffer(executor.dtypes[part], executor.device)  # the floats that a piece of bytes is made of
        self._states: list[ClipState] = []  # a stream has one for each item, and whole clips have one for all
        self.with_less = False  # the request has run out of memory, so its plans are to be smaller

    def open(self, clips: Tensor, most: Capacity) -> Capacity:
        """Plans for whole clips, or for a stream that starts with `clips`. Returns how much it will take at once."""
        executor, manifest = self._executor, self._executor.manifest
        size = latent_size_of(manifest.traits, self._part, clips)
        longest = min(most.chunk_length, executor.longest_chunk)
        if self._is_stream:
            geometry = self._division.frame_geometry(size, executor.transport.rank)
            only = self._programs_of_a_stream(first_frames=clips.shape[2])
            request = executor.plan_request(self._part, geometry, still=False, streams=len(clips), only=only)
            larger = larger_requests(manifest, request, longest)
        else:
            frames, part = clips.shape[2], manifest.parts[self._part]
            latent_frames = manifest.traits.covered_latent_frames(self._part, frames)
            geometry = self._division.frame_geometry(size, executor.transport.rank, latent_frames)
            only = segment_programs(manifest.traits, self._part, part, frames)
            request = executor.plan_request(self._part, geometry, still=frames == 1, only=only)
            most_pixels = _BATCH_PIXELS_ON_A_CPU if executor.device.type == "cpu" else _BATCH_PIXELS
            larger = larger_requests(manifest, request, part.longest_chunk(frames, longest), most.items, most_pixels)
        bands = self._division.bands_per_rank
        plan = executor.plan(request, bands, larger, stays_open=self._is_stream, with_less=self.with_less)
        for _ in range(request.streams):
            self._states.append(executor.open(plan))
        return Capacity(request.streams * plan.geometry.batch, plan.request.chunk_length)

    def _programs_of_a_stream(self, first_frames: int) -> list[Program]:
        """Returns those that are known to be needed once a segment has come, if the model is defined on segments."""
        manifest = self._executor.manifest
        if manifest.traits.segments is None:
            return []
        part = manifest.parts[self._part]
        opening, steady = part.opening(first_frames), part.programs[-1]
        return [opening, steady] if steady.caches_in else [opening]

    def open_as_copy(self, source: Self) -> Capacity:
        """Plans for a fork of a stream that `source` runs, and copies its caches."""
        plan = self._executor.plan_fork(source._states[0].plan, self.with_less)
        for state in source._states:
            self._states.append(self._executor.open(plan))
            self._states[-1].copy_from(state)
        return Capacity(len(self._states), plan.request.chunk_length)

    def give_up_long_chunks(self) -> None:
        """Frees the room that an open stream keeps for chunks of several steps. Its caches stay where they are."""
        plan = self._states[0].plan
        if plan.request.chunk_length > 1:
            shorter = RankPlan(plan.manifest, replace(plan.request, chunk_length=1), plan.arrangement)
            for state in self._states:
                state.plan = shorter

    def reserve(self, chunk: Chunk) -> ResultPieces:
        """Takes all the memory that such a chunk needs, before the other ranks begin it."""
        assert chunk.program is not None
        planned = self._states[0].plan.request.only
        if planned and chunk.program.name not in planned:  # a stream's last segment, which is short and has no caches
            self.close()
            self.open(chunk.frames, Capacity(items=len(chunk.frames)))
        executor, state = self._executor, self._states[0]  # all have the same plan
        executor.resume(state.plan)
        executor.prepare(state, chunk.program)
        transport = executor.transport
        shares = [state.plan.geometry.share(rank) for rank in range(transport.size)]
        shapes = [(len(chunk.frames), *state.result_shape(chunk.program, len(share))) for share in shares]
        receivers = {"all": range(transport.size), "rank0": [0], "none": []}[self._gather]
        dtype = executor.dtypes[self._part]
        if self._frame_format is not None:
            self._pixels.reserve(shapes[transport.rank])
            shapes, dtype = [self._frame_format.shape_of(shape) for shape in shapes], torch.uint8
        own = torch.empty(shapes[transport.rank], dtype=dtype, device=executor.device)
        return ResultPieces(own, shapes, receivers, self._join_shares, keeps_own=self._gather == "none")

    def graph_checksum(self) -> int:
        """Returns a checksum of the CUDA graphs with exchanges in them that it would replay."""
        graphs = self._executor.graphs
        return 0 if graphs is None else graphs.checksum(self._states)

    def compute(self, chunk: Chunk, gathering: Gathering, errors: FirstError) -> None:
        """Fills this rank's piece of a chunk's result."""
        assert chunk.program is not None
        geometry, pixels = self._states[0].plan.geometry, gathering.own
        if self._frame_format is not None:
            item_shape = self._states[0].result_shape(chunk.program, len(geometry.own_share))
            pixels = self._pixels.view((len(pixels), *item_shape))
        numbers = Numbers(chunk.step, chunk.flush, self._numbers)
        starts_anew = self._executor.manifest.traits.starts_anew(self._part, chunk.step)
        sources, results = chunk.frames.split(geometry.batch), pixels.split(geometry.batch)
        for state, source, result in zip(self._states, sources, results, strict=True):
            if starts_anew and state.steps_done > 0:  # these are a batch's next items, or the next window
                state.restart()
            self._executor.run(state, chunk.program, source, result, gathering.not_finite, numbers, errors)
        if self._frame_format is not None:
            errors.attempt(self._frame_format.write_frames, pixels, gathering.own)

    def close(self) -> None:
        """Gives back what it holds. It can be opened again."""
        self._pixels.release()
        while self._states:
            self._states.pop().close()

    def _join_shares(self, shares: list[Tensor]) -> Tensor:
        has_colours_last = self._frame_format is not None
        band_dim = self._executor.manifest.band_dim - (1 if has_colours_last else 0)
        joined = shares[0] if len(shares) == 1 else torch.cat(shares, band_dim)
        return joined.movedim(-1, 1) if has_colours_last else joined
