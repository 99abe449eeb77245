"""Talks to the other ranks: batches of messages, and the round in which the ranks agree on what comes next.

It uses only what is legal under NCCL, over gloo too: flat contiguous messages, no tags, and one order on all ranks.
"""

import json
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from halovae.errors import HalovaeError, InputError, RankError
from halovae.runtime.ranks.bound_gpu import gpu_named_by, stated_gpu

Messages: TypeAlias = Sequence[tuple[int, Tensor]]  # each is a peer and a tensor

_AGREEMENT = "the agreement before a chunk"
_FIRST_CONTACT = "the first contact"
_NOTE_BYTES = 2048  # every note is padded to this, so that a rank knows how much to receive
_ERROR_CHARACTERS = 330  # of an error's text in a note; JSON may take six bytes for each


@dataclass
class _GroupState:
    """What all users of one process group in this process share."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    agreements: int = 0
    why_broken: str | None = None


_GROUP_STATES: weakref.WeakKeyDictionary[Any, _GroupState] = weakref.WeakKeyDictionary()


@dataclass
class InFlight:
    """A batch of messages that has been started."""

    title: str
    works: list[Any]
    peers: list[int]  # of each message
    tensors: list[Tensor]  # kept alive until the wait


def transport(group: dist.ProcessGroup, device_type: str) -> str | None:
    """Returns the library by which `group` sends this device type's tensors from one rank to another, if any."""
    entries = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    library = dict(entry.split(":") for entry in entries).get(device_type)
    if device_type == "cuda" and library == "gloo":
        return None  # gloo takes CUDA tensors only in collectives
    return library


class Link:
    """With no group, it is a link of one rank that sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> None:
        self.group, self.device, self.timeout = group, device, timeout
        if group is None:
            self.rank, self.size = 0, 1
            self._state = _GroupState()
        else:
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            self._state = _GROUP_STATES.setdefault(group, _GroupState())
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
        """NCCL wants every rank in a group's first operation, which a batch of messages does not promise.

        Returns the GPU that the group works on. If that is not this link's, nothing has been sent.
        """
        token = torch.zeros(1, device=self.device)
        with self._guard(_FIRST_CONTACT, self.peers):
            try:
                dist.all_reduce(token, group=self.group)
            except RuntimeError as error:
                bound = gpu_named_by(error)
                if bound is None:
                    raise
                return bound
        self.to_host(_FIRST_CONTACT, token)
        return self.device

    # Messages

    def start(self, title: str, sends: Messages, receives: Messages) -> InFlight:
        assert self.group is not None
        operations, peers, tensors = [], [], []
        for function, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in messages:
                flat = tensor.as_strided((tensor.numel(),), (1,))  # it is dense, in the same order on both ends
                operations.append(dist.P2POp(function, flat, dist.get_global_rank(self.group, peer), self.group))
                peers.append(peer)
                tensors.append(flat)
        self.rounds += 1
        self.bytes_sent += sum(tensor.nbytes for _, tensor in sends)
        with self._guard(title, peers):
            works = dist.batch_isend_irecv(operations) if operations else []
        return InFlight(title, works, peers, tensors)

    def wait(self, batch: InFlight) -> None:
        """On a GPU this makes the current stream wait, and not the host."""
        deadline = time.monotonic() + self.timeout
        one_work_per_message = len(batch.works) == len(batch.peers)  # NCCL has one for the whole batch
        for index, work in enumerate(batch.works):
            peers = [batch.peers[index]] if one_work_per_message else batch.peers
            with self._guard(batch.title, peers):
                if self.device.type == "cuda":
                    work.wait()
                else:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))

    def to_host(self, title: str, tensor: Tensor) -> Tensor:
        """Does `tensor.cpu()`, but gives up after the timeout if the stream is stuck behind a silent peer."""
        if self.peers and self.device.type == "cuda":
            done, started = torch.cuda.Event(), time.monotonic()
            done.record()
            with self._guard(title, self.peers):
                while not done.query():
                    waited = time.monotonic() - started
                    if waited > self.timeout:
                        raise RuntimeError("timed out")
                    time.sleep(min(waited / 100, 0.01))
        return tensor.cpu()

    # Agreements. Each rank calls either `agree` or `fail`. Whatever the outcome, the group stays usable.

    def agree(self, intent: Mapping[str, Any]) -> None:
        """Returns if all ranks have the same intent. Otherwise it raises, as it does on all the others."""
        notes = self._share_notes({"error": None, **intent})
        for rank, note in enumerate(notes):
            if note["error"] is not None:
                raise RankError(f"rank {rank} failed: {note['error']}")
        for rank, note in enumerate(notes):
            for key, expected in notes[0].items():
                if note.get(key) != expected:
                    raise RankError(
                        f"rank {rank} differs from rank 0 in its {key}: {note.get(key)}, not {expected}; "
                        "every rank must make the same calls, in the same order, with the same input"
                    )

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
            rows = own_row.to(self.device).repeat(self.size, 1)
            sends = [(peer, rows[self.rank]) for peer in self.peers]
            receives = [(peer, rows[peer]) for peer in self.peers]
            self.wait(self.start(_AGREEMENT, sends, receives))
            notes = [json.loads(row.numpy().tobytes()) for row in self.to_host(_AGREEMENT, rows)]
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
    def _guard(self, title: str, peers: Sequence[int]) -> Iterator[None]:
        """Turns torch's error for a lost or silent peer into a RankError."""
        if self._state.why_broken is not None:
            raise RankError(f"the process group is unusable, because {self._state.why_broken}; make a new group")
        try:
            yield
        except RuntimeError as error:
            who = " or ".join(str(peer) for peer in sorted(set(peers)))
            timed_out = "timed out" in str(error).lower()
            what = f"did not answer within {self.timeout:g} s" if timed_out else "was lost"
            reason = f"rank {who} {what} at {title}"
            self.abandon(reason)
            raise RankError(f"{reason}, as seen from rank {self.rank}; restart the job") from error
