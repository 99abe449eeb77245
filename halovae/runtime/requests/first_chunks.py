"""Keeps a stream's first chunks on the host, so that it can start again if it runs out of memory."""

from collections.abc import Iterator

from halovae.bundle.traits import PartName
from halovae.runtime.execution.executor import Executor
from halovae.runtime.requests.timeline import Chunk


class FirstChunks:
    """The first chunks are the smallest. They are kept until one has run with all the work of a chunk in mid-clip."""

    def __init__(self, executor: Executor, part: PartName) -> None:
        self._device, self._part = executor.device, executor.manifest.parts[part]
        self._chunks: list[Chunk] = []
        self._chunks_delivered = 0

    def keep(self, chunk: Chunk, has_values: bool) -> None:
        """Copies the frames, since the caller may reuse its tensor. A rank that follows has only their shape."""
        frames = chunk.frames
        if has_values:  # starting again waits for the VAE's own device, so a copy from there need not
            frames = frames.to("cpu", copy=True, non_blocking=frames.device == self._device)
        self._chunks.append(chunk._replace(frames=frames))

    def count_as_delivered(self, chunks: int) -> None:
        self._chunks_delivered += chunks

    @property
    def steps_delivered(self) -> int:
        return sum(map(self._steps_of, self._chunks[: self._chunks_delivered]))

    @property
    def have_shown_the_plan_to_fit(self) -> bool:
        return self.steps_delivered >= len(self._part.programs) + self._part.output_period.first_step

    def step_by_step(self) -> Iterator[Chunk]:
        """Yields the chunks again, the long ones in pieces. A smaller plan may have no room for those."""
        steady = self._part.programs[-1]
        for chunk in self._chunks:
            if self._steps_of(chunk) == 1:
                yield chunk._replace(next_is_ready=False)
            else:
                pieces = chunk.frames.split(steady.input_frames, dim=2)
                for number, frames in enumerate(pieces, start=1):
                    flush = max(chunk.flush - (len(pieces) - number), 0)
                    yield Chunk(frames, next_is_ready=False, program=steady, flush=flush)

    def _steps_of(self, chunk: Chunk) -> int:
        return 1 if chunk.program is None else self._part.length(chunk.program)
