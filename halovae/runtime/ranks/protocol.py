"""What the ranks tell each other: agreements on what comes next, and the gathering of each chunk's result.

All ranks see the same statements and statuses, so all come to the same conclusion, and the group stays usable.
"""

import math
import sys
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import msgspec
import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from halovae._util.collector import is_collecting
from halovae._util.devices import as_current_gpu
from halovae.errors import (
    AllocationError,
    HalovaeError,
    InputError,
    MemoryLimitError,
    NonFiniteError,
    RankError,
    RankInputError,
    RankLostError,
    RankMemoryError,
    is_out_of_memory,
)
from halovae.runtime.ranks.processes import (
    PeerProcesses,
    ProcessName,
    StoreWakeup,
    Wakeup,
    library_of,
    own_process_name,
)
from halovae.runtime.ranks.transport import ROW_BYTES, HostCopy, Messages, Transport

_STATEMENT_BYTES = ROW_BYTES  # every statement is padded to this, so that a rank knows how much to receive
_ERROR_CHARACTERS = 330  # of an error's text in a statement; JSON may take six bytes for each
_CLOSED_PER_STATEMENT = 16  # streams

T = TypeVar("T")
Gather: TypeAlias = Literal["all", "rank0", "none"]
Cause: TypeAlias = Literal["input", "memory", "other"]
_ERRORS: dict[Cause, type[RankError]] = {"input": RankInputError, "memory": RankMemoryError, "other": RankError}


class FirstError:
    """Holds a request's first error on this rank, until an agreement can raise it on all.

    Until then the rank skips its work, but still takes part in every round, so that no other is left waiting.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.error: Exception | None = None

    def attempt(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Returns `work(*arguments)`, or None if that fails or is skipped."""
        return None if self.error is not None else self.catch(work, *arguments)

    def catch(self, work: Callable[..., T], *arguments: object) -> T | None:
        """Runs `work` even after an error, as a round needs. Returns None if it fails."""
        try:
            return work(*arguments)
        except RankLostError:
            raise  # no agreement can follow
        except Exception as error:
            if self.error is None:
                self.error = _explained(error, self._device)
            return None


def _explained(error: Exception, device: torch.device) -> Exception:
    """Turns running out of memory into our own error. Any other error is returned as it is."""
    if is_out_of_memory(error) and not isinstance(error, MemoryLimitError):
        traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
        return AllocationError(f"{device} ran out of memory; free some of it, or state a lower `memory`")
    return error


def cause_of(error: Exception) -> Cause:
    """Returns what the other ranks need to raise an error of the same kind."""
    if isinstance(error, MemoryLimitError):
        return "memory"
    return "input" if isinstance(error, InputError) else "other"


class Statement(Struct):
    """What one rank sends to all others in an agreement.

    It either goes on with a call, fails in one, only has streams to close, or follows rank 0.
    """

    purpose: Literal["call", "fail", "close", "follow"]
    intent: dict[str, Any] = {}  # what must be the same on all ranks that call
    offer: Any = None  # what may differ
    call: Any = None  # from rank 0: what ranks that follow are to do
    error: str | None = None
    cause: Cause = "other"  # of the error
    stream: str | None = None  # that the call belongs to
    spares_stream: bool = False  # if the ranks cannot go on with the call, the stream stays as it was
    closed: list[str] = []  # the streams that this rank has closed since its last statement


@dataclass(eq=False)
class StreamRecord:
    """What a rank knows of a stream that all ranks take part in."""

    name: str
    has_started: bool = False
    why_ended: str | None = None
    was_closed: bool = False  # by another rank, with nothing wrong
    is_spared: bool = False

    @contextmanager
    def spared(self) -> Iterator[None]:
        """Within the block, an agreement that fails does not end the stream. Nothing there may change its state."""
        self.is_spared = True
        try:
            yield
        finally:
            self.is_spared = False

    def end(self, why: str, was_closed: bool = False) -> None:
        if self.why_ended is None:
            self.why_ended, self.was_closed = why, was_closed


class StreamEndedError(RankError):
    """The other ranks have left the stream that this one wants to go on with."""


class StreamClosedError(StreamEndedError):
    """Another rank has closed it."""


class _AgreementLog:
    """What has been agreed in one process group. The counts are the same on every rank."""

    def __init__(self) -> None:
        self.rounds = 0  # of agreements, void or not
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

    def record(self, statements: Sequence[Statement]) -> bool:
        """Takes in a round. Returns False if it is void, because a rank was only there to close streams."""
        self.rounds += 1
        closed = {name: rank for rank, statement in enumerate(statements) for name in statement.closed}
        for name, rank in closed.items():
            self._end(name, f"rank {rank} has closed it", was_closed=True)
        if any(statement.purpose == "close" or statement.stream in closed for statement in statements):
            return False

        self._agreements += 1
        self._streams_made = 0
        if (problem := problem_in(statements)) is not None:
            for statement in statements:
                if not statement.spares_stream:
                    self._end(statement.stream, str(problem), was_closed=False)
        return True

    def _end(self, name: str | None, why: str, was_closed: bool) -> None:
        stream = None if name is None else self._streams.get(name)
        if stream is not None:
            stream.end(why, was_closed)


_LOGS: weakref.WeakKeyDictionary[Any, _AgreementLog] = weakref.WeakKeyDictionary()  # by process group


def problem_in(statements: Sequence[Statement]) -> RankError | None:
    """Returns the reason why the ranks cannot go on together, if there is one."""
    for rank, statement in enumerate(statements):
        if statement.purpose == "fail":
            return _ERRORS[statement.cause](f"rank {rank} failed: {statement.error}")
    followers = [rank for rank, statement in enumerate(statements) if statement.purpose == "follow"]
    if not followers:
        return _first_disagreement(statements)
    if len(followers) < len(statements) - 1:
        return RankError(f"only rank {followers[0]} follows; every rank but 0 must call `follow`, or none")
    if statements[0].call is None:
        return RankError(f"rank {followers[0]} began to follow in the middle of a request")
    return None


def _first_disagreement(statements: Sequence[Statement]) -> RankError | None:
    for rank, statement in enumerate(statements):
        for key, expected in statements[0].intent.items():
            if statement.intent.get(key) != expected:
                return _disagreement(rank, key, statement.intent.get(key), expected)
    return None


def _disagreement(rank: int, what: str, found: object, expected: object) -> RankError:
    return RankError(
        f"rank {rank} differs from rank 0 in its {what}: {found}, not {expected}; "
        "every rank must make the same calls, in the same order, with the same input"
    )


class Link:
    """This rank's side of the agreements.

    In each, it calls one of `agree`, `open_request`, `fail`, `close_streams` and `next_call`.
    """

    def __init__(self, transport: Transport, wakeup: Wakeup | None = None) -> None:
        """A group of our own comes with its `wakeup`. The caller's gets one as the ranks meet."""
        self.transport, self._rank, self._peers = transport, transport.rank, transport.peers
        group, device_type = transport.group, transport.device.type
        self.log = _AgreementLog() if group is None else _LOGS.setdefault(group, _AgreementLog())
        self.is_followed = wakeup is not None  # as of the latest request
        self._wakeup, self._is_callers_group = wakeup, wakeup is None
        self._followers_have_left = False
        if group is not None and self._peers and self._is_callers_group and library_of(group, device_type) is None:
            raise InputError(
                f"the process group ({dist.get_backend(group)}) cannot send {device_type} tensors; "
                "use nccl for CUDA devices and gloo for the CPU"
            )

    # The first rounds

    def connect(self) -> None:
        """Makes the first contact. If the group is bound to another GPU than this rank's, it raises on all ranks."""
        device = self.transport.device
        if not self._peers or device.type != "cuda" or (bound := self.transport.connect()) == device:
            return
        error = InputError(
            f"the process group is bound to {bound}, but the VAE is on {device}; "
            f'pass device_id=torch.device("{device}") to init_process_group, or load with device="{bound}"'
        )
        # The other ranks are waiting, and only the group's own GPU can reach them.
        on_that_gpu = Transport(self.transport.group, bound, self.transport.timeout)
        with torch.cuda.device(bound):
            on_that_gpu.connect()
            Link(on_that_gpu).fail(error)

    def meet(self, intent: Mapping[str, Any]) -> None:
        """Makes the first agreement, in which the ranks also learn each other's processes."""
        processes, tokens = zip(*self.agree(intent, offer=(own_process_name(), uuid.uuid4().hex)), strict=True)
        transport, names = self.transport, [ProcessName(*process) for process in processes]
        transport.processes = PeerProcesses({peer: names[peer] for peer in self._peers})
        transport.ranks_on_this_host = sum(name.host == names[self._rank].host for name in names)
        if transport.group is not None and self._peers and self._wakeup is None:
            self._wakeup = StoreWakeup(transport.group.get_group_store(), name=tokens[0])

    # Agreements

    def agree(self, intent: Mapping[str, Any], offer: Any = None, stream: StreamRecord | None = None) -> list[Any]:
        """Returns every rank's `offer`, if all have the same intent. Otherwise it raises, as it does on the others."""
        statements = self._agreed(Statement("call", {**intent, "phase": "an agreement"}, offer=offer), stream)
        return [statement.offer for statement in statements]

    def open_request(self, intent: Mapping[str, Any], call: Any, stream: StreamRecord | None = None) -> None:
        """Starts a request on all ranks, and sets `is_followed`. Ranks that follow get the `call`."""
        statements = self._agreed(Statement("call", {**intent, "phase": "an opening"}, call=call), stream)
        if stream is not None and not stream.has_started:
            self.log.start(stream)
        self.is_followed = statements[-1].purpose == "follow"

    def _agreed(self, statement: Statement, stream: StreamRecord | None) -> list[Statement]:
        statements = self._share_until_it_counts(statement, stream)
        if problem := problem_in(statements):
            raise problem
        return statements

    def fail(self, error: Exception, stream: StreamRecord | None = None) -> NoReturn:
        """Tells the other ranks of `error`, unless they are not waiting for this one, and raises it."""
        if isinstance(error, RankLostError):
            raise error
        if not self.transport.is_broken and not self._followers_have_left:
            text = (str(error) or type(error).__name__)[:_ERROR_CHARACTERS].encode(errors="replace").decode()
            with suppress(StreamEndedError):
                self._share_until_it_counts(Statement("fail", error=text, cause=cause_of(error)), stream)
        is_the_only_caller = not self._peers or (self.is_followed and self._rank == 0)
        if isinstance(error, HalovaeError) and not is_the_only_caller:
            error.args = (f"rank {self._rank}: {error}",)
        raise error

    @contextmanager
    def failing_together(self, stream: StreamRecord | None = None) -> Iterator[None]:
        """Makes an error in the block raise on all ranks. The others must be on their way to an agreement."""
        try:
            yield
        except Exception as error:
            with self.transport.turn():
                self.fail(_explained(error, self.transport.device), stream)

    # Closing streams

    def close_streams(self, *streams: StreamRecord) -> None:
        """Ends streams on all ranks. It may be called from a finaliser, so it never raises."""
        for stream in streams:
            if stream.why_ended is None and self._peers:
                self.log.unannounced.append(stream.name)
            stream.end("this rank has closed it")
        # The collector runs at other moments on each rank, even within a round. The next statement tells the others.
        if not self.log.unannounced or is_collecting() or self.transport.lock.is_mine or not self._can_still_talk():
            return
        with suppress(RankLostError), self.transport.turn():
            while self.log.unannounced:
                self._share(Statement("close"))

    def _can_still_talk(self) -> bool:
        if sys.is_finalizing() or self.transport.lock.is_inherited or self._followers_have_left:
            return False
        if self._is_callers_group:
            try:
                dist.get_backend(self.transport.group)
            except ValueError:  # the caller has destroyed it
                return False
        return True

    # Following rank 0

    def following(self) -> AbstractContextManager[None]:
        """Returns the context that a follower stays in for as long as it follows."""
        assert self._wakeup is not None
        return self._wakeup.listening()

    def wait_for_rank_0(self) -> bool:
        """Waits, with no limit, until rank 0 comes to the next agreement. Returns False if it has closed instead."""
        assert self._wakeup is not None
        try:
            return self._wakeup.wait(self.log.rounds, self._check_rank_0)
        except RuntimeError as error:  # the store has gone, as it does with rank 0
            raise self.transport.lost([0]) from error

    def _check_rank_0(self) -> None:
        if self.transport.processes.has_ended(0):
            raise self.transport.lost([0])

    def next_call(self) -> Any:
        """Joins the agreement that rank 0 has come to. Returns its call, or None if it has none."""
        statements = self._share(Statement("follow"))
        if statements is None or problem_in(statements) is not None:
            return None
        return statements[0].call

    def dismiss_followers(self) -> None:
        """Ends the ranks that this one has started. On others, it makes `wait_for_rank_0` return False."""
        if self.transport.own_ranks is not None:
            self.transport.end_own_ranks()
            self._followers_have_left = True
        elif isinstance(self._wakeup, StoreWakeup) and self._rank == 0 and self._can_still_talk():
            with suppress(RuntimeError):  # the store has gone, and so have its users
                self._followers_have_left = self._wakeup.close() or self.is_followed
            self._wakeup = None

    # Trading statements

    def _share_until_it_counts(self, statement: Statement, stream: StreamRecord | None) -> list[Statement]:
        if stream is not None:
            statement.stream, statement.spares_stream = stream.name, stream.is_spared
        while True:
            if stream is not None and stream.why_ended is not None:
                kind = StreamClosedError if stream.was_closed else StreamEndedError
                raise kind(f"the stream has ended, because {stream.why_ended}")
            if statements := self._share(statement):
                return statements

    def _share(self, statement: Statement) -> list[Statement] | None:
        """Returns every rank's statement after one round, or None if the round is void."""
        statement.closed = self.log.unannounced[:_CLOSED_PER_STATEMENT]
        del self.log.unannounced[: len(statement.closed)]
        statements = self._traded(statement) if self._peers else [statement]
        if self._peers and all(other.purpose == "follow" for other in statements[1:]):
            self.is_followed = True
        return statements if self.log.record(statements) else None

    def _traded(self, statement: Statement) -> list[Statement]:
        transport, title, text = self.transport, "the agreement", msgspec.json.encode(statement)
        if len(text) > _STATEMENT_BYTES:
            raise RuntimeError(f"a statement to the other ranks may take {_STATEMENT_BYTES} bytes, found {len(text)}")
        if self._rank == 0 and self._wakeup is not None:
            with transport.guard("the start of a request"):
                self._wakeup.notify(self.log.rounds)
        with as_current_gpu(transport.device), torch.inference_mode(False):
            transport.wait_for_earlier_rounds()
            own_row = torch.frombuffer(bytearray(text.ljust(_STATEMENT_BYTES)), dtype=torch.uint8)
            rows = transport.arrived(transport.start_to_host(title, transport.share(title, own_row)))
        return [msgspec.json.decode(row.numpy().tobytes(), type=Statement) for row in rows]


@dataclass
class ResultPieces:
    """How a chunk's result is split into one piece for each rank, and who puts the pieces together."""

    own: Tensor  # dense; this rank's piece is computed into it
    shapes: Sequence[Sequence[int]]  # of every rank's piece
    receivers: Sequence[int]  # the ranks that get every piece
    assemble: Callable[[list[Tensor]], Tensor]  # makes a receiver's result of them
    keeps_own: bool = False  # a rank that is no receiver makes its result of its own piece, and otherwise has none


class Gathering:
    """Brings together a chunk's result, and every rank's status. On a GPU, none of that makes the host wait.

    Make it before the ranks agree, since it takes memory. It can serve one chunk after another of the same shape.
    """

    _TITLE = "the gathering of a chunk"

    def __init__(self, transport: Transport, pieces: ResultPieces) -> None:
        self._transport, self._pieces, self.own = transport, pieces, pieces.own
        own = pieces.own
        self._status = torch.zeros(3, dtype=torch.int32, device=own.device)
        self.not_finite, self._has_failed, self._input_checksum = self._status.split(1)
        receivers = [peer for peer in transport.peers if peer in pieces.receivers]
        senders = transport.peers if transport.rank in pieces.receivers else []

        # A round sends each rank a message of its own, so several receivers take a copy each.
        self._copies = own.new_empty(len(receivers), own.numel()) if len(receivers) > 1 else None
        to_send = own.view(-1)[: len(receivers) * own.numel()] if self._copies is None else self._copies.view(-1)
        self._outgoing = Messages(to_send, [own.numel() if rank in receivers else 0 for rank in range(transport.size)])
        lengths = [math.prod(shape) if rank in senders else 0 for rank, shape in enumerate(pieces.shapes)]
        self._incoming = Messages(own.new_empty(sum(lengths)), lengths)

    def record_input(self, frames: Tensor) -> None:
        """Puts a checksum of the chunk's input into this rank's status."""
        if self._transport.peers:
            self._input_checksum.copy_(_checksum(frames))

    def trade_pieces(self) -> None:
        if self._transport.peers and self._pieces.receivers:
            if self._copies is not None:
                self._copies.copy_(self.own.view(1, self.own.numel()))
            self._transport.wait(self._transport.start(self._TITLE, self._outgoing, self._incoming))

    def result(self) -> Tensor | None:
        """Returns what this rank gets of the pieces, if anything."""
        transport, pieces = self._transport, self._pieces
        if transport.rank not in pieces.receivers:
            return pieces.assemble([self.own]) if pieces.keeps_own else None
        by_rank = list(self._incoming.tensor.split(list(self._incoming.lengths)))
        for peer in transport.peers:
            by_rank[peer] = by_rank[peer].view(*pieces.shapes[peer])
        by_rank[transport.rank] = self.own
        return pieces.assemble(by_rank)

    def trade_statuses(self, has_failed: bool) -> HostCopy:
        """Returns all ranks' statuses on their way to the host, for `problem_in_chunk`."""
        if has_failed:
            self._has_failed.fill_(1)
        return self._transport.start_to_host(self._TITLE, self._transport.share(self._TITLE, self._status))


def problem_in_chunk(statuses: Tensor, dtype: torch.dtype) -> Exception | None:
    """Returns why a chunk's result must not be used, if there is a reason. It is the same on every rank."""
    not_finite, has_failed, checksums = statuses.T.tolist()
    if any(has_failed):
        return RankError(f"rank {has_failed.index(1)} failed in a chunk")
    for rank, checksum in enumerate(checksums):
        if checksum != checksums[0]:
            return _disagreement(rank, "input checksum", f"{checksum:08x}", f"{checksums[0]:08x}")
    if any(not_finite):
        where = f" on rank {not_finite.index(1)}" if len(statuses) > 1 else ""
        may_overflow = dtype == torch.float16
        advice = "float16 has overflowed; export with --dtype bfloat16" if may_overflow else "check the input's scale"
        return NonFiniteError(f"the result holds NaN or infinity{where}: {advice}")
    return None


def _checksum(chunk: Tensor) -> Tensor:
    """Hashes the sums of the values' bit patterns along rows and columns, on the chunk's device, into 31 bits.

    It is all integer arithmetic, which is the same on every device.
    """
    prime = 2**31 - 1
    bits = chunk.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[chunk.dtype.itemsize])
    sums = torch.cat([bits.sum(axis, dtype=torch.int64).flatten() for axis in (-1, -2)])
    places = torch.arange(1, len(sums) + 1, device=chunk.device)
    weights = (places * places % prime) * places % prime  # not linear in the place, so that swaps do not cancel
    return (sums % prime * weights % prime).sum() % prime
