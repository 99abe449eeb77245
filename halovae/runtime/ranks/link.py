"""Talks to the other ranks: rounds of messages, and the round in which the ranks agree on what comes next.

A round is one call of `all_to_all_single`, which every rank makes in the same order, under NCCL as over gloo.
"""

import json
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from halovae._util.turns import TurnLock
from halovae.errors import HalovaeError, InputError, RankError
from halovae.runtime.ranks.bound_gpu import gpu_named_by, stated_gpu
from halovae.runtime.ranks.roll_call import silent_peers

_AGREEMENT = "the agreement"
_FIRST_CONTACT = "the first contact"
_LONGEST_ROLL_CALL = 10.0  # seconds
_NOTE_BYTES = 2048  # every note is padded to this, so that a rank knows how much to receive
_ERROR_CHARACTERS = 330  # of an error's text in a note; JSON may take six bytes for each


@dataclass
class _GroupState:
    """What all users of one process group in this process share."""

    lock: TurnLock
    agreements: int = 0
    why_broken: str | None = None


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


class Messages(NamedTuple):
    """One message for each rank, end to end in a flat tensor. Any of them may be empty."""

    tensor: Tensor
    lengths: Sequence[int]


@dataclass
class InFlight:
    """A round that has been started."""

    title: str
    work: Any
    tensors: tuple[Tensor, Tensor]  # kept alive until the wait


@dataclass
class HostCopy:
    """A tensor on its way to the host."""

    title: str
    tensor: Tensor
    done: torch.cuda.Event | None  # None if it has arrived already


def transport(group: dist.ProcessGroup, device_type: str) -> str | None:
    """Returns the library by which `group` sends this device type's tensors from one rank to another, if any."""
    entries = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    library = dict(entry.split(":") for entry in entries).get(device_type)
    if device_type == "cuda" and library == "gloo":
        return None  # gloo takes CUDA tensors only in collectives
    return library


def disagreement(rank: int, what: str, found: object, expected: object) -> RankError:
    return RankError(
        f"rank {rank} differs from rank 0 in its {what}: {found}, not {expected}; "
        "every rank must make the same calls, in the same order, with the same input"
    )


class Link:
    """With no group, it is a link of one rank that sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> None:
        self.group, self.device, self.timeout = group, device, timeout
        if group is None:
            self.rank, self.size = 0, 1
            self._state = _GroupState(TurnLock(survives_fork=device.type == "cpu"))
        else:
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            self._state = _GROUP_STATES.setdefault(group, _GroupState(TurnLock(survives_fork=False)))
        self.lock = self._state.lock
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.rounds = 0
        self.bytes_sent = 0
        if group is not None and self.peers and transport(group, device.type) is None:
            raise InputError(
                f"the process group ({dist.get_backend(group)}) cannot send {device.type} tensors; "
                "use nccl for CUDA devices and gloo for the CPU"
            )

    @property
    def agreements(self) -> int:
        """The agreements so far. Every rank has the same count, so it can serve as a stream's name."""
        return self._state.agreements

    def connect(self) -> None:
        """Makes the first contact. If the group is bound to another GPU than this link's, it raises on all ranks."""
        if not self.peers or self.device.type != "cuda":
            return
        assert self.group is not None
        bound = stated_gpu(self.group)
        if bound in (None, self.device):
            bound = self._contact()
        if bound == self.device:
            return
        error = InputError(
            f"the process group is bound to {bound}, but the VAE is on {self.device}; "
            f'pass device_id=torch.device("{self.device}") to init_process_group, or load with device="{bound}"'
        )
        # The other ranks are waiting, and only the group's own GPU can reach them.
        messenger = Link(self.group, bound, self.timeout)
        with torch.cuda.device(bound):
            messenger._contact()
            messenger.fail(error)

    def _contact(self) -> torch.device:
        """Returns the GPU that the group works on. If that is not this link's, nothing has been sent."""
        token = torch.zeros(1, device=self.device)
        with self._guard(_FIRST_CONTACT):
            try:
                dist.all_reduce(token, group=self.group)
            except RuntimeError as error:
                bound = gpu_named_by(error)
                if bound is None:
                    raise
                return bound
        self.arrived(self.start_to_host(_FIRST_CONTACT, token))
        return self.device

    # Messages

    def start(self, title: str, outgoing: Messages, incoming: Messages) -> InFlight:
        self.rounds += 1
        self.bytes_sent += outgoing.tensor.nbytes
        with self._guard(title):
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
        """Returns every rank's `row`, stacked, after one round."""
        copies = row.repeat(self.size, 1)
        if not self.peers:
            return copies
        rows, lengths = torch.empty_like(copies), [len(row)] * self.size
        self.wait(self.start(title, Messages(copies.flatten(), lengths), Messages(rows.view(-1), lengths)))
        return rows

    def start_to_host(self, title: str, tensor: Tensor) -> HostCopy:
        """Starts a copy that the host can wait for without waiting for the work that follows it."""
        if self.device.type != "cuda":
            return HostCopy(title, tensor.cpu(), done=None)
        on_host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        on_host.copy_(tensor, non_blocking=True)
        return HostCopy(title, on_host, torch.cuda.current_stream(self.device).record_event())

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
                time.sleep(min(waited / 100, 0.01))
        return copy.tensor

    # Agreements. Each rank calls either `agree` or `fail`. Whatever the outcome, the group stays usable.

    def agree(self, intent: Mapping[str, Any], offer: Any = None) -> list[Any]:
        """Returns every rank's `offer`, if all have the same intent. Otherwise it raises, as it does on the others."""
        notes = self._share_notes({"error": None, **intent, "offer": offer})
        offers = [note.pop("offer", None) for note in notes]
        for rank, note in enumerate(notes):
            if note["error"] is not None:
                raise RankError(f"rank {rank} failed: {note['error']}")
        for rank, note in enumerate(notes):
            for key, expected in notes[0].items():
                if note.get(key) != expected:
                    raise disagreement(rank, key, note.get(key), expected)
        return offers

    def fail(self, error: Exception) -> NoReturn:
        """Tells the other ranks of `error`, and raises it."""
        self._share_notes({"error": (str(error) or type(error).__name__)[:_ERROR_CHARACTERS]})
        raise self.with_rank(error)

    def _share_notes(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """Returns every rank's note, after one round. Notes travel as JSON."""
        notes = [note]
        if self.peers:
            text = json.dumps(note, ensure_ascii=False).encode(errors="replace")
            if len(text) > _NOTE_BYTES:
                raise RuntimeError(f"a note to the other ranks may take {_NOTE_BYTES} bytes, found {len(text)}")
            own_row = torch.frombuffer(bytearray(text.ljust(_NOTE_BYTES)), dtype=torch.uint8)
            rows = self.share(_AGREEMENT, own_row.to(self.device, non_blocking=True))
            notes = [json.loads(row.numpy().tobytes()) for row in self.arrived(self.start_to_host(_AGREEMENT, rows))]
        self._state.agreements += 1
        return notes

    # Errors

    def with_rank(self, error: Exception) -> Exception:
        """Returns this rank's own error, with a message that says which rank it is."""
        if not self.peers or not isinstance(error, HalovaeError):
            return error
        return type(error)(f"rank {self.rank}: {error}").with_traceback(error.__traceback__)

    def abandon(self, reason: str) -> None:
        """Refuses all further messages, because this rank has left an exchange half done."""
        if self.peers and self._state.why_broken is None:
            self._state.why_broken = reason

    @contextmanager
    def _guard(self, title: str) -> Iterator[None]:
        """Turns torch's error for a lost or silent peer into a RankError."""
        if self._state.why_broken is not None:
            raise RankError(f"the process group is unusable, because {self._state.why_broken}; make a new group")
        try:
            yield
        except RuntimeError as error:
            who = " or ".join(str(peer) for peer in self._suspects())
            timed_out = "timed out" in str(error).lower()
            what = f"did not answer within {self.timeout:g} s" if timed_out else "was lost"
            reason = f"rank {who} {what} at {title}"
            self.abandon(reason)
            raise RankError(f"{reason}, as seen from rank {self.rank}; restart the job") from error

    @property
    def _roll_call_seconds(self) -> float:
        """The part of the timeout that is kept for finding out who is silent."""
        return min(self.timeout / 4, _LONGEST_ROLL_CALL)

    def _suspects(self) -> list[int]:
        """Returns the ranks that a failed round may be due to. Under NCCL, nothing can pass the stuck round to ask."""
        if self.device.type == "cuda":
            return self.peers
        assert self.group is not None
        return silent_peers(self.group, self.peers, self._roll_call_seconds) or self.peers
