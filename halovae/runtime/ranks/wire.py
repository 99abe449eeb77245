"""Sends rounds of messages between the ranks, and notices when one of them is lost.

A round is one collective call, which every rank makes in the same order, under NCCL as over gloo.
"""

import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.turns import TurnLock
from halovae.errors import RankLostError
from halovae.runtime.ranks.notes import AgreementLog
from halovae.runtime.ranks.peer_processes import PeerProcesses
from halovae.runtime.ranks.roll_call import silent_peers

ROW_BYTES = 3072  # the most that a rank can `share`
_LONGEST_ROLL_CALL = 10.0  # seconds
_SECONDS_TO_DELIVER = 1.0  # the last messages of a rank that has ended may still be on their way for this long


class Messages(NamedTuple):
    """One message for each rank, end to end in a flat tensor. Any of them may be empty."""

    tensor: Tensor
    lengths: Sequence[int]


@dataclass
class InFlight:
    """A round that has been started."""

    title: str
    work: Any
    tensors: tuple[Tensor, ...]  # kept alive until the wait


@dataclass
class HostCopy:
    """A tensor on its way to the host."""

    title: str
    tensor: Tensor
    done: torch.cuda.Event | None  # None if it has arrived already


@dataclass
class _GroupState:
    """What all users of one process group in this process share."""

    lock: TurnLock
    log: AgreementLog = field(default_factory=AgreementLog)
    latest_copy: HostCopy | None = None  # every run of rounds ends with one
    why_broken: str | None = None

    def note_loss(self, rank: int) -> None:
        self.why_broken = self.why_broken or f"rank {rank} was lost"


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


def group_timeout(timeout: float) -> timedelta:
    """Returns the limit for a group that we make. At that limit torch ends the process, so ours must come well before.

    A round can be queued for one timeout before the host starts to wait for it. Ranks also start at their own pace.
    """
    return timedelta(seconds=2 * timeout + 60)


class Wire:
    """With no group, it is one rank that sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> None:
        self.group, self.device, self.timeout = group, device, timeout
        if group is None:
            self.rank, self.size = 0, 1
            self._state = _GroupState(TurnLock(survives_fork=device.type == "cpu"))
        else:
            self.rank, self.size = group.rank(), group.size()
            self._state = _GROUP_STATES.setdefault(group, _GroupState(TurnLock(survives_fork=False)))
        self.lock = self._state.lock
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.processes = PeerProcesses({})
        self.rounds = 0
        self.bytes_sent = 0
        with torch.inference_mode(False):  # taken now, so that a rank with no memory left can still say so
            self._rows = torch.empty(2, self.size * ROW_BYTES if self.peers else 0, dtype=torch.uint8, device=device)

    # Rounds

    def start(self, title: str, outgoing: Messages, incoming: Messages) -> InFlight:
        self.rounds += 1
        self.bytes_sent += outgoing.tensor.nbytes
        with self._guard(title):
            # Given by keyword, a private group would make torch's logging of an error raise another error.
            work = dist.all_to_all_single(
                incoming.tensor,
                outgoing.tensor,
                list(incoming.lengths),
                list(outgoing.lengths),
                self.group,
                async_op=True,
            )
        return InFlight(title, work, (outgoing.tensor, incoming.tensor))

    def wait(self, round: InFlight) -> None:
        """On a GPU this makes the current stream wait, and not the host."""
        with self._guard(round.title):
            if self.device.type == "cuda":
                round.work.wait()
            else:
                round.work.wait(timedelta(seconds=self.timeout - self._roll_call_seconds))

    def share(self, title: str, row: Tensor) -> Tensor:
        """Returns every rank's `row`, stacked, after one round. They are valid until the next call."""
        if not self.peers:
            return row[None]
        copies, rows = (space[: self.size * row.nbytes].view(row.dtype).view(self.size, -1) for space in self._rows)
        copies.copy_(row, non_blocking=True)
        lengths = [len(row)] * self.size
        self.wait(self.start(title, Messages(copies.view(-1), lengths), Messages(rows.view(-1), lengths)))
        return rows

    def broadcast(self, title: str, tensor: Tensor) -> None:
        """Fills every rank's dense `tensor` with rank 0's."""
        assert self.group is not None
        self.rounds += 1
        if self.rank == 0:
            self.bytes_sent += tensor.nbytes
        options = dist.BroadcastOptions()
        options.rootRank = 0
        with self._guard(title):
            work = self.group.broadcast([tensor], options)
        self.wait(InFlight(title, work, (tensor,)))

    # Waiting for the device

    def start_to_host(self, title: str, tensor: Tensor) -> HostCopy:
        """Starts a copy that the host can wait for without waiting for the work that follows it."""
        if self.device.type != "cuda":
            return HostCopy(title, tensor.to("cpu", copy=True), done=None)
        on_host = torch.empty_like(tensor, device="cpu", pin_memory=True)
        on_host.copy_(tensor, non_blocking=True)
        self._state.latest_copy = HostCopy(title, on_host, torch.cuda.current_stream(self.device).record_event())
        return self._state.latest_copy

    def arrived(self, copy: HostCopy) -> Tensor:
        """Waits for a copy, but gives up after the timeout if the stream is stuck behind a silent peer."""
        if copy.done is None:
            return copy.tensor
        if not self.peers:
            copy.done.synchronize()
            return copy.tensor
        started = time.monotonic()
        with self._guard(copy.title):
            while not copy.done.query():
                waited = time.monotonic() - started
                if waited > self.timeout:
                    raise RuntimeError("timed out")
                if waited > _SECONDS_TO_DELIVER and self.processes.ended():
                    raise RuntimeError("a rank has ended")
                time.sleep(min(waited / 100, 0.01))
        self._check_usable()  # an abort ends the rounds too, and leaves their tensors unwritten
        return copy.tensor

    def wait_for_earlier_rounds(self) -> None:
        """Call this before anything that may wait for the GPU. Behind a lost peer's round, that would wait for ever."""
        if self.peers and self._state.latest_copy is not None:
            self.arrived(self._state.latest_copy)

    # Lost ranks

    @property
    def is_broken(self) -> bool:
        return self._state.why_broken is not None

    def abandon(self, reason: str) -> None:
        """Refuses all further messages, because this rank has left an exchange half done."""
        if self.peers and self._state.why_broken is None:
            self._state.why_broken = reason

    def check_peers(self) -> None:
        """Raises if a rank is known to be lost. It sends nothing."""
        self._check_usable()
        if ended := self.processes.ended():
            raise self._lost(ended, "was lost")

    def _check_usable(self) -> None:
        if self._state.why_broken is not None:
            raise RankLostError(f"the ranks are unusable, because {self._state.why_broken}; start new ones")

    @contextmanager
    def _guard(self, title: str) -> Iterator[None]:
        """Turns torch's error for a lost or silent peer into a RankLostError."""
        self._check_usable()
        try:
            yield
        except RuntimeError as error:
            timed_out = "timed out" in str(error).lower()
            what = f"did not answer within {self.timeout:g} s" if timed_out else "was lost"
            raise self._lost(self._suspects(), f"{what} at {title}") from error

    def _lost(self, ranks: Sequence[int], what: str) -> RankLostError:
        reason = f"rank {' or '.join(map(str, ranks))} {what}"
        self.abandon(reason)
        return RankLostError(f"{reason}, as seen from rank {self.rank}; restart the job")

    @property
    def _roll_call_seconds(self) -> float:
        """The part of the timeout that is kept for finding out who is silent."""
        return min(self.timeout / 4, _LONGEST_ROLL_CALL)

    def _suspects(self) -> list[int]:
        """Returns the ranks that a failed round may be due to. Under NCCL, nothing can pass the stuck round to ask."""
        if self.device.type == "cuda":
            return self.processes.ended() or self.peers
        assert self.group is not None
        return silent_peers(self.group, self.peers, self._roll_call_seconds) or self.peers
