"""Takes one stream's chunks through the ranks. Each chunk has four phases: reserve, agree, compute and gather.

The caller may do anything between two chunks, so the ranks meet in an agreement before each. A rank on which anything
has gone wrong since the last one, even in the caller's iterator, goes there to report it, so that all ranks raise
together and none is left waiting.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.ranks.gathering import Gathering
from halovae.runtime.ranks.verdicts import Verdict
from halovae.runtime.requests import phases
from halovae.runtime.requests.chunk_runner import Capacity, ChunkRunner
from halovae.runtime.requests.timeline import Chunk


class _Enqueued(NamedTuple):
    gathering: Gathering
    verdict: Verdict


class Stream:
    def __init__(
        self, executor: Executor, runner: ChunkRunner, intent: Mapping[str, Any], check_open: Callable[[], None]
    ) -> None:
        """`intent` is what all ranks must be doing."""
        self._executor, self._link, self._runner = executor, executor.link, runner
        self._intent, self._check_open = intent, check_open
        self.chunk_length = 1  # the longest that all ranks can take
        self._capacity: Capacity | None = None  # this rank's
        self._name: int | None = None  # tells this stream from others that are open at the same time
        self._chunks_done = 0
        self._unread: _Enqueued | None = None  # the previous chunk, if its verdict is to be read after this one starts

    def run(self, chunks: Iterator[Chunk]) -> Generator[Tensor, None, None]:
        """Yields each chunk's result, if this rank gets one. It holds no lock at a yield, so streams can interleave."""
        try:
            while (chunk := self._next_chunk(chunks)) is not None:
                for result in self._run_chunk(chunk):
                    if self._executor.stream is not None:  # the caller will use it on another CUDA stream
                        result.record_stream(torch.cuda.current_stream(self._executor.device))
                    yield result
            with self._link.lock, self._executor.on_stream():
                self._link.agree(self._intent_for({"input shape": "none (the stream ended)"}))
        finally:
            self._runner.close()

    def _next_chunk(self, chunks: Iterator[Chunk]) -> Chunk | None:
        try:
            return next(chunks, None)
        except Exception as error:
            self._executor.fail_on_all_ranks(error)

    def _run_chunk(self, chunk: Chunk) -> list[Tensor]:
        """Returns the results that are now complete: the previous chunk's, this one's, both or neither."""
        with self._link.lock, self._executor.on_stream():
            gathering = self._reserve(chunk)
            self._agree(chunk)
            finished = [] if self._unread is None else [self._unread]
            failure = None if self._unread is None else self._unread.verdict.failure
            verdict = phases.compute_and_gather(self._executor, self._runner, chunk, gathering, failure)
            self._chunks_done += 1

            # If the next chunk is at hand, the device gets it before the host waits for this one.
            self._unread = _Enqueued(gathering, verdict)
            if not chunk.next_is_ready:
                finished.append(self._unread)
                self._unread = None
            for enqueued in finished:
                if error := enqueued.verdict.error():
                    raise error
            return self._assemble(finished)

    def _reserve(self, chunk: Chunk) -> Gathering:
        """Does all that may fail before the agreement."""
        try:
            self._check_open()
            if self._capacity is None:
                self._capacity = self._runner.open(chunk.frames, Capacity(items=len(chunk.frames)))
            return Gathering(self._link, self._runner.reserve(chunk))
        except Exception as error:
            self._link.fail(explained(error, self._executor.device))

    def _agree(self, chunk: Chunk) -> None:
        assert self._capacity is not None
        intent = self._intent_for({"input shape": list(chunk.frames.shape), "chunk lengths": chunk.next_is_ready})
        capacities = phases.agree(self._executor, self._runner, intent, self._capacity)
        self.chunk_length = min(capacity.chunk_length for capacity in capacities)

    def _intent_for(self, description: Mapping[str, Any]) -> dict[str, Any]:
        if self._name is None:
            self._name = self._link.agreements
        return {**self._intent, "stream": self._name, "chunk index": self._chunks_done, **description}

    def _assemble(self, finished: list[_Enqueued]) -> list[Tensor]:
        try:
            results = [enqueued.gathering.result() for enqueued in finished]
        except Exception as error:
            self._link.fail(explained(error, self._executor.device))
        return [result for result in results if result is not None]
