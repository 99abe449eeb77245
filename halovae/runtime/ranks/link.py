"""Talking to the other ranks: batches of messages, and the round in which ranks agree on what comes next.

Only what is legal under NCCL is used, also over gloo: flat contiguous messages, no tags, and one order on all ranks.
"""

import json
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from halovae.errors import HalovaeError, InputError, RankError

Messages: TypeAlias = Sequence[tuple[int, Tensor]]

_NOTE_BYTES = 2048


@dataclass
class _Channel:
    """What all users of one group in this process share."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    rounds: int = 0
    broken: str | None = None


_CHANNELS: weakref.WeakKeyDictionary[Any, _Channel] = weakref.WeakKeyDictionary()


@dataclass
class InFlight:
    title: str
    works: list[Any]
    peers: list[int]
    tensors: list[Tensor]  # kept alive until the wait


def transport(group: dist.ProcessGroup, device_type: str) -> str | None:
    """The backend by which `group` sends tensors of this device type. gloo sends no CUDA tensors point to point."""
    backend = dict(entry.split(":") for entry in dist.get_backend_config(group).split(",")).get(device_type)
    return None if (device_type, backend) == ("cuda", "gloo") else backend


class Link:
    """With no group, a link of one rank that sends nothing."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, timeout: float) -> None:
        self.group, self.device, self.timeout = group, device, timeout
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        self.peers = [rank for rank in range(self.size) if rank != self.rank]
        self.bytes_sent = self.rounds = 0
        self._channel = _Channel() if group is None else _CHANNELS.setdefault(group, _Channel())
        self.lock = self._channel.lock
        if group is not None and self.peers and transport(group, device.type) is None:
            raise InputError(
                f"the process group ({dist.get_backend(group)}) cannot send {device.type} tensors; "
                "use nccl for CUDA devices and gloo for the CPU"
            )

    @property
    def agreements(self) -> int:
        """The same on every rank, so it can name a stream."""
        return self._channel.rounds

    def connect(self) -> None:
        """NCCL wants every rank in a group's first operation, which a batch of messages does not promise."""
        if self.peers and self.device.type == "cuda":
            token = torch.zeros(1, device=self.device)
            with self._guard("the first contact", self.peers):
                dist.all_reduce(token, group=self.group)
            self.to_host("the first contact", token)

    def start(self, title: str, sends: Messages, receives: Messages) -> InFlight:
        assert self.group is not None
        operations, peers, tensors = [], [], []
        for function, messages in ((dist.irecv, receives), (dist.isend, sends)):
            for peer, tensor in messages:
                flat = tensor.as_strided((tensor.numel(),), (1,))  # dense in some order, the same on both ends
                operations.append(dist.P2POp(function, flat, dist.get_global_rank(self.group, peer), self.group))
                peers.append(peer)
                tensors.append(flat)
        self.rounds += 1
        self.bytes_sent += sum(tensor.nbytes for _, tensor in sends)
        with self._guard(title, peers):
            return InFlight(title, dist.batch_isend_irecv(operations) if operations else [], peers, tensors)

    def wait(self, batch: InFlight) -> None:
        """On a GPU this makes the current stream wait, not the host."""
        deadline = time.monotonic() + self.timeout
        for index, work in enumerate(batch.works):
            with self._guard(
                batch.title, [batch.peers[index]] if len(batch.works) == len(batch.peers) else batch.peers
            ):
                if self.device.type == "cuda":
                    work.wait()
                else:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.001)))

    def to_host(self, title: str, tensor: Tensor) -> Tensor:
        """`tensor.cpu()`, but giving up after the timeout if the stream is stuck behind a silent peer."""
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

    def share(self, title: str, note: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Every rank's note, in one round. Notes travel as JSON."""
        if not self.peers:
            return [dict(note)]
        text = json.dumps(note, ensure_ascii=False).encode(errors="replace").ljust(_NOTE_BYTES)
        assert len(text) == _NOTE_BYTES
        notes = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(self.device).repeat(self.size, 1)
        sends = [(peer, notes[self.rank]) for peer in self.peers]
        self.wait(self.start(title, sends, [(peer, notes[peer]) for peer in self.peers]))
        return [json.loads(row.numpy().tobytes()) for row in self.to_host(title, notes)]

    def agree(self, intent: Mapping[str, Any], error: Exception | None = None) -> None:
        """Return if all ranks have the same intent and no error. Otherwise all raise, and the group stays usable."""
        problem = None if error is None else f"{error or type(error).__name__}"[:350]
        notes = self.share("the agreement before a chunk", {"error": problem, **intent})
        self._channel.rounds += 1
        if error is not None:
            raise self.named(error)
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

    def named(self, error: Exception) -> Exception:
        """This rank's own error, saying which rank it is."""
        if not self.peers or not isinstance(error, HalovaeError):
            return error
        return type(error)(f"rank {self.rank}: {error}").with_traceback(error.__traceback__)

    def abandon(self, reason: str) -> None:
        """Refuse all further messages: this rank has left an exchange half done."""
        if self.peers:
            self._channel.broken = self._channel.broken or reason

    @contextmanager
    def _guard(self, title: str, peers: Sequence[int]) -> Iterator[None]:
        if self._channel.broken is not None:
            raise RankError(f"the process group is unusable, because {self._channel.broken}; make a new group")
        try:
            yield
        except RuntimeError as error:
            who = " or ".join(map(str, sorted(set(peers))))
            silent = "timed out" in str(error).lower()
            reason = f"rank {who} {f'did not answer within {self.timeout:g} s' if silent else 'was lost'} at {title}"
            self.abandon(reason)
            raise RankError(f"{reason}, as seen from rank {self.rank}; restart the job") from error
