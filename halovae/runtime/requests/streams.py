"""Takes one stream's chunks through the ranks. Each chunk has four phases: reserve, agree, compute and gather.

Before each chunk the ranks meet in an agreement. A rank on which anything has gone wrong since the last one, even in
the caller's iterator, goes there to report it, so that all ranks raise together and none is left waiting.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.ranks.gathering import Gathering
from halovae.runtime.requests.chunk_runner import ChunkRunner
from halovae.runtime.requests.inputs import checksum
from halovae.runtime.requests.timeline import Chunk


class Stream:
    def __init__(
        self,
        executor: Executor,
        runner: ChunkRunner,
        intent: Mapping[str, Any],
        chunk_count: int | None,
        check_open: Callable[[], None],
    ) -> None:
        """`intent` is what all ranks must be doing. With no `chunk_count`, they also agree on where the stream ends."""
        self._executor, self._link, self._runner = executor, executor.link, runner
        self._intent, self._chunk_count, self._check_open = intent, chunk_count, check_open
        self._name: int | None = None  # tells this stream from others that are open at the same time
        self._chunks_done = 0
        self._postponed: Gathering | None = None  # of the previous chunk, if it is to be gathered during this one

    def run(self, chunks: Iterator[Chunk]) -> Generator[Tensor, None, None]:
        """Yields each chunk's result, if this rank gets one. It holds no lock at a yield, so streams can interleave."""
        try:
            while self._agreement_follows:
                chunk = self._next_chunk(chunks)
                if chunk is None:
                    self._agree_on_end()
                    return
                for result in self._run_chunk(chunk):
                    if self._executor.stream is not None:  # the caller will use it on another CUDA stream
                        result.record_stream(torch.cuda.current_stream(self._executor.device))
                    yield result
        finally:
            self._runner.close()

    @property
    def _agreement_follows(self) -> bool:
        return self._chunk_count is None or self._chunks_done < self._chunk_count

    def _next_chunk(self, chunks: Iterator[Chunk]) -> Chunk | None:
        try:
            return next(chunks, None)
        except Exception as error:
            self._executor.fail_on_all_ranks(error)

    def _run_chunk(self, chunk: Chunk) -> list[Tensor]:
        """Returns the results that are now complete: the previous chunk's, this one's, both or neither."""
        with self._link.lock, self._executor.on_stream():
            frames, gathering, description = self._reserve(chunk)
            self._agree(description)
            finished = self._compute(frames, gathering)
            if chunk.next_is_ready:
                self._postponed = gathering
            else:
                gathering.start()
                gathering.finish()
                finished.append(gathering)
            return self._assemble(finished)

    def _reserve(self, chunk: Chunk) -> tuple[Tensor, Gathering, dict[str, Any]]:
        """Does all that may fail before the agreement. Returns the frames on the device, and their description."""
        try:
            self._check_open()
            frames = chunk.frames.to(self._executor.device, getattr(torch, self._executor.manifest.dtype))
            gathering = Gathering(self._link, self._runner.reserve(frames))
            description: dict[str, Any] = {"input shape": list(frames.shape), "chunk lengths": chunk.next_is_ready}
            if self._link.peers:
                description["input checksum"] = checksum(frames)
        except Exception as error:
            self._link.fail(explained(error, self._executor.device))
        return frames, gathering, description

    def _agree(self, description: Mapping[str, Any]) -> None:
        if self._name is None:
            self._name = self._link.agreements
        self._link.agree({**self._intent, "stream": self._name, "chunk index": self._chunks_done, **description})

    def _agree_on_end(self) -> None:
        with self._link.lock, self._executor.on_stream():
            self._agree({"input shape": "none (the stream ended)"})

    def _compute(self, frames: Tensor, gathering: Gathering) -> list[Gathering]:
        """Computes this rank's piece between the start and the finish of a postponed gathering, which it returns."""
        previous, self._postponed = self._postponed, None
        failure = None
        if previous is not None:
            previous.start()
            failure = previous.failure
        failure = self._runner.compute(frames, gathering.pieces.own, gathering.not_finite, failure)
        if failure is not None:
            gathering.record_failure(failure)
        self._chunks_done += 1
        if previous is None:
            return []
        previous.finish()
        return [previous]

    def _assemble(self, finished: list[Gathering]) -> list[Tensor]:
        try:
            results = [gathering.result() for gathering in finished]
        except Exception as raised:
            error = explained(raised, self._executor.device)
        else:
            return [result for result in results if result is not None]
        if self._agreement_follows:
            self._link.fail(error)
        raise error
