"""Sends rounds of messages between the ranks, and notices when one of them is lost.

A round is one collective call, which every rank makes in the same order, under NCCL as over gloo.
"""

import os
import re
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.signals import HeldInterrupt, holding_interrupts
from halovae.errors import BackendError, RankLostError
from halovae.runtime.ranks.processes import OwnRanks, PeerProcesses

_FIRST_CONTACT = "the first contact"
_REFUSAL_OF_A_GPU = re.compile(r"(?:is bound to device|Expected tensor on) (cuda:\d+)")
ROW_BYTES = 3072  # the most that a rank can `share`
_LONGEST_SEARCH = 10.0  # seconds, for the silent rank after a round has failed
_SECONDS_TO_DELIVER = 1.0  # the last messages of a rank that has ended may still be on their way for this long


class TurnLock:
    """Lets threads take turns, and does not hang in a forked process. The thread whose turn it is may enter again."""

    def __init__(self, survives_fork: bool) -> None:
        """`survives_fork` says that a forked process can use what the lock guards, unless that was in use."""
        self._lock = threading.RLock()
        self._depth = 0
        self._owner: int | None = None  # the thread whose turn it is
        self._pid = os.getpid()
        self._survives_fork = survives_fork

    @property
    def is_inherited(self) -> bool:
        return os.getpid() != self._pid

    @property
    def is_mine(self) -> bool:
        return self._owner == threading.get_ident()

    def __enter__(self) -> None:
        if self.is_inherited:
            if not self._survives_fork or self._depth > 0:
                raise BackendError(
                    "this VAE belongs to the parent process: a fork cannot take over a GPU, other ranks, or a call "
                    "that is running; call `halovae.load` after the fork"
                )
            self._lock, self._pid = threading.RLock(), os.getpid()
        self._lock.acquire()
        self._owner = threading.get_ident()
        self._depth += 1

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._owner = None
        self._lock.release()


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
    latest_copy: HostCopy | None = None  # every run of rounds ends with one
    why_broken: str | None = None

    def note_loss(self, rank: int) -> None:
        self.why_broken = self.why_broken or f"rank {rank} was lost"


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


class Transport:
    """Sends this rank's rounds, and waits for them within the timeout. With no group, it is a lone rank."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: float, own_ranks: OwnRanks | None = None
    ) -> None:
        """`own_ranks` are the other ranks, if this one has started them."""
        self.group, self.device, self.timeout, self.own_ranks = group, device, timeout, own_ranks
        if group is None:
            self.rank, self.size = 0, 1
            self._state = _GroupState(TurnLock(survives_fork=device.type == "cpu"))
        else:
            self.rank, self.size = group.rank(), group.size()
            self._state = _GROUP_STATES.setdefault(group, _GroupState(TurnLock(survives_fork=False)))
        if own_ranks is not None:
            own_ranks.watcher.on_loss.append(self._state.note_loss)
        self.lock = self._state.lock
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.processes = PeerProcesses({})
        self.ranks_on_this_host = 1  # until the ranks have met
        self.rounds = 0
        self.bytes_sent = 0
        with torch.inference_mode(False):  # taken now, so that a rank with no memory left can still say so
            self._rows = torch.empty(2, self.size * ROW_BYTES if self.peers else 0, dtype=torch.uint8, device=device)

    @contextmanager
    def turn(self) -> Iterator[HeldInterrupt]:
        """Gives this thread the group. Ctrl-C waits for the end of the block, where it leaves no round half done."""
        with self.lock, holding_interrupts(catch_signal=bool(self.peers)) as held:
            self.wait_for_earlier_rounds()
            try:
                yield held
            except Exception:
                raise
            except BaseException:
                self.abandon(f"rank {self.rank} was interrupted in a request")
                raise

    # Rounds

    def connect(self) -> torch.device:
        """Makes the first contact on a GPU. Returns the GPU that the group is bound to, which refuses any other.

        If that is not this transport's device, nothing has been sent.
        """
        assert self.group is not None
        stated = self.group.bound_device_id  # by `device_id`, when the group was made
        if stated is not None and stated.type == "cuda" and stated != self.device:
            return stated
        token = torch.zeros(1, device=self.device)
        with self.guard(_FIRST_CONTACT):
            try:
                dist.all_reduce(token, dist.ReduceOp.SUM, self.group)
            except RuntimeError as error:
                # From torch 2.15, a group with no `device_id` chooses a GPU by itself, and only this error says which.
                # Before that it takes the GPU of its first tensor, so a guess would turn away programs that work.
                if refusal := _REFUSAL_OF_A_GPU.search(str(error)):
                    return torch.device(refusal[1])
                raise
        self.arrived(self.start_to_host(_FIRST_CONTACT, token))
        return self.device

    def start(self, title: str, outgoing: Messages, incoming: Messages) -> InFlight:
        self.rounds += 1
        self.bytes_sent += outgoing.tensor.nbytes
        with self.guard(title):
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
        """Waits for a round. On a GPU the current stream waits, and not the host."""
        with self.guard(round.title):
            if self.device.type == "cuda":
                round.work.wait()
            else:
                round.work.wait(timedelta(seconds=self.timeout - self._search_seconds))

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
        with self.guard(title):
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

    def start_to_host_beside(self, title: str, tensor: Tensor) -> HostCopy:
        """Starts such a copy on a CUDA stream of its own, so that the work that follows need not wait for it."""
        if self.device.type != "cuda":
            return self.start_to_host(title, tensor)
        self._copy_stream.wait_stream(torch.cuda.current_stream(self.device))
        tensor.record_stream(self._copy_stream)
        with torch.cuda.stream(self._copy_stream):
            return self.start_to_host(title, tensor)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def arrived(self, copy: HostCopy) -> Tensor:
        """Waits for a copy, but gives up after the timeout if the stream is stuck behind a silent peer."""
        if copy.done is None:
            return copy.tensor
        if not self.peers:
            copy.done.synchronize()
            return copy.tensor
        started = time.monotonic()
        with self.guard(copy.title):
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
        """Waits, within the timeout, for all rounds so far. Behind a lost peer's, any other wait would never end."""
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
        if self.own_ranks is not None:
            self.own_ranks.stop()  # so that no GPU is left waiting in a round

    @contextmanager
    def abandoning_on_error(self, what: str) -> Iterator[None]:
        """Abandons the ranks if the block raises, since the others are then waiting in the middle of its rounds."""
        try:
            yield
        except BaseException:
            self.abandon(f"rank {self.rank} {what}")
            raise

    def end_own_ranks(self) -> None:
        """Ends the ranks that this one has started. Their rounds need no waiting for after that."""
        assert self.own_ranks is not None
        self.own_ranks.stop()
        self._state.latest_copy = None

    def check_peers(self) -> None:
        """Raises if a rank is known to be lost. It sends nothing."""
        self._check_usable()
        if ended := self.processes.ended():
            raise self.lost(ended)

    def _check_usable(self) -> None:
        if self._state.why_broken is not None:
            raise RankLostError(f"the ranks are unusable, because {self._state.why_broken}; start new ones")

    @contextmanager
    def guard(self, title: str) -> Iterator[None]:
        """Turns torch's error for a lost or silent peer into a RankLostError."""
        self._check_usable()
        try:
            yield
        except RuntimeError as error:
            timed_out = "timed out" in str(error).lower()
            what = f"did not answer within {self.timeout:g} s" if timed_out else "was lost"
            raise self.lost(self._suspects(), f"{what} at {title}") from error

    def lost(self, ranks: Sequence[int], what: str = "was lost") -> RankLostError:
        """Marks the ranks as unusable, and returns the error to raise."""
        reason = f"rank {' or '.join(map(str, ranks))} {what}"
        self.abandon(reason)
        return RankLostError(f"{reason}, as seen from rank {self.rank}; restart the job")

    @property
    def _search_seconds(self) -> float:
        """The part of the timeout that is kept for finding out who is silent."""
        return min(self.timeout / 4, _LONGEST_SEARCH)

    def _suspects(self) -> list[int]:
        """Returns the ranks that a failed round may be due to. Under NCCL, nothing can pass the stuck round to ask."""
        if self.device.type == "cuda":
            return self.processes.ended() or self.peers
        assert self.group is not None
        return _silent_peers(self.group, self.peers, self._search_seconds) or self.peers


def _silent_peers(group: dist.ProcessGroup, peers: Sequence[int], seconds: float) -> list[int]:
    """Returns the peers that do not answer a message, since the error of a round over gloo does not name them.

    The round has failed on the healthy ones too, and they do the same.
    """
    silent = set()
    calls: list[tuple[int, Any]] = []
    for peer in peers:
        try:
            calls.append((peer, group.recv([torch.empty(1, device="cpu")], peer, 0)))
            calls.append((peer, group.send([torch.ones(1, device="cpu")], peer, 0)))
        except RuntimeError:
            silent.add(peer)
    deadline = time.monotonic() + seconds
    for peer, work in calls:
        try:
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))
        except RuntimeError:
            silent.add(peer)
    return sorted(silent)
