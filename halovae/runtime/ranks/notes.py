"""The notes that ranks trade to agree on what comes next, and what every rank concludes from them.

All ranks see the same notes, so all come to the same conclusion.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from halovae.errors import InputError, MemoryLimitError, RankError, RankInputError, RankMemoryError

Cause: TypeAlias = Literal["input", "memory", "other"]
_ERRORS: dict[Cause, type[RankError]] = {"input": RankInputError, "memory": RankMemoryError, "other": RankError}


def cause_of(error: Exception) -> Cause:
    """Returns what the other ranks need to raise an error of the same kind."""
    if isinstance(error, MemoryLimitError):
        return "memory"
    return "input" if isinstance(error, InputError) else "other"


class Note(Struct):
    """A rank either goes on with a call, fails in one, only has streams to close, or follows rank 0."""

    purpose: Literal["call", "fail", "close", "follow"]
    intent: dict[str, Any] = {}  # what must be the same on all ranks that call
    offer: Any = None  # what may differ
    order: Any = None  # from rank 0: what ranks that follow are to do
    error: str | None = None
    cause: Cause = "other"  # of the error
    stream: str | None = None  # that the call is a step of
    closed: list[str] = []  # the streams that this rank has closed since its last note


@dataclass(eq=False)
class StreamRecord:
    """What a rank knows of a stream that all ranks take part in."""

    name: str
    has_started: bool = False
    why_ended: str | None = None
    was_closed: bool = False  # by another rank, with nothing wrong

    def end(self, why: str, was_closed: bool = False) -> None:
        if self.why_ended is None:
            self.why_ended, self.was_closed = why, was_closed


class StreamEndedError(RankError):
    """The other ranks have left the stream that this one wants to go on with."""


class StreamClosedError(StreamEndedError):
    """Another rank has closed it."""


class AgreementLog:
    """What has been agreed in one process group. The counts are the same on every rank."""

    def __init__(self) -> None:
        self.rounds = 0  # of notes
        self.unannounced: list[str] = []  # streams that this rank has closed, and the others do not know it
        self._agreements = 0  # rounds that were not void
        self._streams_made = 0  # since the last agreement
        self._streams: weakref.WeakValueDictionary[str, StreamRecord] = weakref.WeakValueDictionary()

    def new_stream(self) -> StreamRecord:
        """Names a stream by when it was made, so that it can be closed before it has started."""
        self._streams_made += 1
        stream = StreamRecord(f"made {self._agreements}.{self._streams_made}")
        self._streams[stream.name] = stream
        return stream

    def start(self, stream: StreamRecord) -> None:
        """Names a stream by the agreement that has just started it. Ranks may have made it at different times."""
        self._streams.pop(stream.name, None)
        stream.name, stream.has_started = str(self._agreements), True
        self._streams[stream.name] = stream

    def record(self, notes: Sequence[Note]) -> bool:
        """Takes in a round. Returns False if it is void, because a rank was only there to close streams."""
        self.rounds += 1
        closed = {name: rank for rank, note in enumerate(notes) for name in note.closed}
        for name, rank in closed.items():
            self._end(name, f"rank {rank} has closed it", was_closed=True)
        if any(note.purpose == "close" or note.stream in closed for note in notes):
            return False

        self._agreements += 1
        self._streams_made = 0
        if (problem := problem_in(notes)) is not None:
            for note in notes:
                self._end(note.stream, str(problem), was_closed=False)
        return True

    def _end(self, name: str | None, why: str, was_closed: bool) -> None:
        stream = None if name is None else self._streams.get(name)
        if stream is not None:
            stream.end(why, was_closed)


def problem_in(notes: Sequence[Note]) -> RankError | None:
    """Returns the reason why the ranks cannot go on together, if there is one."""
    for rank, note in enumerate(notes):
        if note.purpose == "fail":
            return _ERRORS[note.cause](f"rank {rank} failed: {note.error}")
    followers = [rank for rank, note in enumerate(notes) if note.purpose == "follow"]
    if not followers:
        return _first_disagreement(notes)
    if len(followers) < len(notes) - 1:
        return RankError(f"only rank {followers[0]} follows; every rank but 0 must call `follow`, or none")
    if notes[0].order is None:
        return RankError(f"rank {followers[0]} began to follow in the middle of a request")
    return None


def _first_disagreement(notes: Sequence[Note]) -> RankError | None:
    for rank, note in enumerate(notes):
        for key, expected in notes[0].intent.items():
            if note.intent.get(key) != expected:
                return disagreement(rank, key, note.intent.get(key), expected)
    return None


def disagreement(rank: int, what: str, found: object, expected: object) -> RankError:
    return RankError(
        f"rank {rank} differs from rank 0 in its {what}: {found}, not {expected}; "
        "every rank must make the same calls, in the same order, with the same input"
    )
