"""Two phases of a chunk that streams and whole clips have in common: the agreement, and the work itself."""

from collections.abc import Mapping
from typing import Any

from halovae.runtime.execution.executor import Executor, explained
from halovae.runtime.ranks.gathering import Gathering
from halovae.runtime.ranks.notes import StreamRecord
from halovae.runtime.ranks.verdicts import Verdict
from halovae.runtime.requests.chunk_runner import Capacity, ChunkRunner
from halovae.runtime.requests.feeding import Feeder
from halovae.runtime.requests.inputs import checksum
from halovae.runtime.requests.timeline import Chunk


class TryAgainWithLess(Exception):
    """A rank has run out of memory. All ranks raise this at the same point, and at most once in a request."""


def agree(
    executor: Executor,
    runner: ChunkRunner,
    intent: Mapping[str, Any],
    own: Capacity | None,
    stream: StreamRecord | None = None,
) -> list[Capacity]:
    """Raises on all ranks unless they have the same intent. Returns each rank's capacity.

    A rank that has run out of memory has no capacity, and then all raise TryAgainWithLess.
    """
    offers = executor.link.agree(intent, None if own is None else (*own, runner.graph_count()), stream)
    if None in offers:
        raise TryAgainWithLess
    graph_counts = {graph_count for _, _, graph_count in offers}
    if len(graph_counts) > 1 and executor.graphs is not None:
        executor.graphs.clear()  # so that all ranks capture the same chunks again
    return [Capacity(items, chunk_length) for items, chunk_length, _ in offers]


def compute_and_gather(
    executor: Executor,
    runner: ChunkRunner,
    chunk: Chunk,
    feeder: Feeder,
    gathering: Gathering,
    failure: Exception | None,
) -> Verdict:
    """Enqueues all of a chunk's work. It raises only if a rank is lost: any other error goes into the verdict."""
    frames, failure = feeder.feed(chunk.frames, failure)
    chunk = chunk._replace(frames=frames)
    if failure is None and executor.link.peers:
        try:
            gathering.report.input_checksum.copy_(checksum(frames))
        except Exception as error:
            failure = explained(error, executor.device)
    failure = runner.compute(chunk, gathering.pieces.own, gathering.report.not_finite, failure)
    return gathering.gather(failure, feeder.dtype)
