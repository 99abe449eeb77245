"""Takes one stream's chunks through the ranks. Each chunk has four phases: reserve, agree, compute and gather.

The caller may do anything between two chunks, so the ranks meet in an agreement before each. A rank on which anything
has gone wrong since the last one, even in the caller's iterator, goes there to report it, so that all ranks raise
together and none is left waiting. So does a rank that closes the stream.

A stream that runs out of memory near its start is run again from there with a smaller plan, once.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halovae.errors import AllocationError
from halovae.runtime.execution.executor import explained
from halovae.runtime.ranks.gathering import Gathering
from halovae.runtime.ranks.notes import StreamClosedError, StreamEndedError
from halovae.runtime.ranks.verdicts import Verdict
from halovae.runtime.requests import phases
from halovae.runtime.requests.chunk_runner import Capacity, ChunkRunner
from halovae.runtime.requests.feeding import Feeder
from halovae.runtime.requests.first_chunks import FirstChunks
from halovae.runtime.requests.orders import EndStream, RunChunk
from halovae.runtime.requests.tasks import Task
from halovae.runtime.requests.timeline import Chunk

_NO_INPUT = "none (the stream ended)"


class _Enqueued(NamedTuple):
    gathering: Gathering
    verdict: Verdict


class Stream:
    def __init__(self, task: Task, check_open: Callable[[], None]) -> None:
        self._executor, self._link, self.task, self._check_open = task.executor, task.executor.link, task, check_open
        self.record = self._link.log.new_stream()
        self.chunk_length = 1  # the longest that all ranks can take
        self._is_followed = False
        self._runner: ChunkRunner | None = None
        self._capacity: Capacity | None = None  # this rank's
        self._chunks_done = 0
        self._unread: _Enqueued | None = None  # the previous chunk, if its verdict is to be read after this one starts
        self._first_chunks: FirstChunks | None = FirstChunks(task.executor, task.part)  # None if it cannot start again

    @property
    def is_ahead(self) -> bool:
        """Whether the device has a chunk whose result has not been yielded."""
        return self._unread is not None

    def run(self, chunks: Iterator[Chunk]) -> Iterator[Tensor]:
        """Yields each chunk's result, if this rank gets one. It holds no lock at a yield, so streams can interleave."""
        try:
            while (chunk := self._next_chunk(chunks)) is not None:
                with self._link.turn(), self._executor.on_stream():
                    self._announce(chunk)
                    results = self._run_chunk(chunk)
                while results:
                    yield self._for_the_caller(results.pop(0))
        except StreamClosedError:
            misses_results = self.task.gives_result_to(self._link.rank, self._is_followed)
            if misses_results or not self.record.was_closed:
                raise
        else:
            self._agree_on_the_end()

    def follow(self, chunk: Chunk) -> None:
        """Does this rank's part of a chunk that rank 0 has announced."""
        self._is_followed = True
        with self._executor.on_stream():
            self._run_chunk(chunk)

    def close(self) -> None:
        """Gives back its memory, and ends it on the other ranks too, unless it has ended there."""
        self.release()
        self._link.close_streams(self.record)

    def release(self) -> None:
        self._unread = self._first_chunks = None
        if self._runner is not None:
            self._runner.close()

    def _next_chunk(self, chunks: Iterator[Chunk]) -> Chunk | None:
        try:
            chunk = next(chunks, None)
            if chunk is not None or not self.record.has_started:
                self._check_open()
            return chunk
        except Exception as error:
            self._executor.fail_on_all_ranks(error, self.record)

    def _announce(self, chunk: Chunk) -> None:
        """Finds out, with the first chunk, whether the other ranks follow this one. If so, tells them of each chunk."""
        if self.record.has_started and not self._is_followed:
            return
        order = RunChunk(
            self.task.part,
            self.task.output,
            stream=self.record.name if self.record.has_started else None,
            shape=list(chunk.frames.shape),
            program=None if chunk.program is None else chunk.program.name,
            next_is_ready=chunk.next_is_ready,
            flush=chunk.flush,
            timestep=self.task.timestep,
        )
        self._is_followed = self._link.open_request(self._intent_of(chunk), order, self.record)

    def _run_chunk(self, chunk: Chunk) -> list[Tensor]:
        """Returns the results that are now complete: the previous chunk's, this one's, both or neither."""
        if self._runner is None:
            self._runner = self.task.new_runner(self._is_followed)
        with suppress(phases.TryAgainWithLess):
            return self._attempt(chunk)
        return self._start_again()

    def _start_again(self) -> list[Tensor]:
        """Runs all chunks so far with a smaller plan, and returns the results that the caller has not had."""
        assert self._runner is not None and self._first_chunks is not None
        first_chunks = self._first_chunks
        self._unread = self._first_chunks = self._capacity = None
        self._runner.use_less_memory()
        self._executor.recover_memory()
        results = []
        for step, chunk in enumerate(first_chunks.step_by_step()):
            result = self._attempt(chunk)
            if step >= first_chunks.steps_delivered:
                results += result
        return results

    def _attempt(self, chunk: Chunk) -> list[Tensor]:
        assert self._runner is not None
        feeder = Feeder(self._executor, self.task.dtype, self._is_followed)
        gathering = self._reserve(chunk, feeder)
        own = None if gathering is None else self._capacity
        capacities = phases.agree(self._executor, self._runner, self._intent_of(chunk), own, self.record)
        assert gathering is not None
        self.chunk_length = min(capacity.chunk_length for capacity in capacities)

        finished = [] if self._unread is None else [self._unread]
        failure = None if self._unread is None else self._unread.verdict.failure
        verdict = phases.compute_and_gather(self._executor, self._runner, chunk, feeder, gathering, failure)
        self._chunks_done += 1

        # If the next chunk is at hand, the device gets it before the host waits for this one.
        self._unread = _Enqueued(gathering, verdict)
        if not chunk.next_is_ready:
            finished.append(self._unread)
            self._unread = None
        for enqueued in finished:
            if self._first_chunks is not None and enqueued.verdict.ran_out_of_memory():
                raise phases.TryAgainWithLess
            if error := enqueued.verdict.error():
                self.record.end("it has failed")  # as it does on every rank
                raise error
        if self._first_chunks is not None:
            self._first_chunks.count_as_delivered(len(finished))
            if self._first_chunks.have_shown_the_plan_to_fit:
                self._first_chunks = None
        return self._assemble(finished)

    def _reserve(self, chunk: Chunk, feeder: Feeder) -> Gathering | None:
        """Does all that may fail before the agreement. Returns None if it has run out of memory, and can try again."""
        assert self._runner is not None
        can_try_again = False
        try:
            if self._first_chunks is not None:
                self._first_chunks.keep(chunk, has_values=self._link.rank == 0 or not self._is_followed)
                can_try_again = True
            if self._capacity is None:
                self._capacity = self._runner.open(chunk.frames, Capacity(items=len(chunk.frames)))
            gathering = Gathering(self._link, self._runner.reserve(chunk))
            feeder.reserve(chunk.frames)
            return gathering
        except Exception as error:
            failure = explained(error, self._executor.device)
            if can_try_again and isinstance(failure, AllocationError):
                return None
            self._link.fail(failure, self.record)

    def _assemble(self, finished: list[_Enqueued]) -> list[Tensor]:
        try:
            results = [enqueued.gathering.result() for enqueued in finished]
        except Exception as error:
            self._link.fail(explained(error, self._executor.device), self.record)
        return [result for result in results if result is not None]

    def _for_the_caller(self, result: Tensor) -> Tensor:
        if self._executor.stream is not None:  # the caller will use it on another CUDA stream
            result.record_stream(torch.cuda.current_stream(self._executor.device))
        return result

    def _agree_on_the_end(self) -> None:
        """If the stream has been closed after its last output, here or on another rank, nothing is missing."""
        intent = self._intent_with({"input shape": _NO_INPUT})
        with self._link.turn(), suppress(StreamEndedError):
            self._link.open_request(intent, EndStream(self.record.name), self.record)
        self.record.end("it is complete")

    def _intent_of(self, chunk: Chunk) -> dict[str, Any]:
        shape = _NO_INPUT if chunk.flush else list(chunk.frames.shape)
        return self._intent_with({"input shape": shape, "chunk lengths": chunk.next_is_ready})

    def _intent_with(self, description: Mapping[str, Any]) -> dict[str, Any]:
        name = self.record.name if self.record.has_started else "a new one"
        return {**self.task.intent, "stream": name, "chunk index": self._chunks_done, **description}
