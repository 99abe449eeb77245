"""The rounds in which the ranks agree on what comes next. Whatever their outcome, the group stays usable."""

import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, Self

import msgspec
import torch
import torch.distributed as dist

from halovae._util.collector import is_collecting
from halovae._util.devices import as_current_gpu
from halovae._util.signals import HeldInterrupt, holding_interrupts
from halovae.errors import HalovaeError, InputError, RankLostError
from halovae.runtime.ranks.bells import Bell, StoreBell
from halovae.runtime.ranks.bound_gpu import gpu_named_by, stated_gpu
from halovae.runtime.ranks.notes import Note, StreamClosedError, StreamEndedError, StreamRecord, cause_of, problem_in
from halovae.runtime.ranks.own_ranks import OwnRanks
from halovae.runtime.ranks.peer_processes import PeerProcesses, ProcessName, own_process_name
from halovae.runtime.ranks.wire import ROW_BYTES, Wire

_AGREEMENT = "the agreement"
_FIRST_CONTACT = "the first contact"
_BELL = "the start of a request"
_NOTE_BYTES = ROW_BYTES  # every note is padded to this, so that a rank knows how much to receive
_ERROR_CHARACTERS = 330  # of an error's text in a note; JSON may take six bytes for each
_CLOSED_PER_NOTE = 16  # streams


def transport(group: dist.ProcessGroup, device_type: str) -> str | None:
    """Returns the library by which `group` sends this device type's tensors from one rank to another, if any."""
    entries = dist.get_backend_config(group).split(",")  # such as "cpu:gloo,cuda:nccl"
    library = dict(entry.split(":") for entry in entries).get(device_type)
    if device_type == "cuda" and library == "gloo":
        return None  # gloo takes CUDA tensors only in collectives
    return library


class Link(Wire):
    """In each round of notes, a rank calls one of `agree`, `open_request`, `fail`, `close_streams` and `next_order`."""

    def __init__(
        self, group: dist.ProcessGroup | None, device: torch.device, timeout: float, bell: Bell | None = None
    ) -> None:
        """A group of our own comes with its `bell`. The caller's gets one as the ranks meet."""
        super().__init__(group, device, timeout)
        self.log = self._state.log
        self.is_followed = bell is not None  # as of the latest request
        self._bell, self._is_callers_group = bell, bell is None
        self.own_ranks: OwnRanks | None = None  # that this rank has started
        self.ranks_on_this_host = 1  # until the ranks have met
        self._followers_have_left = False
        if group is not None and self.peers and self._is_callers_group and transport(group, device.type) is None:
            raise InputError(
                f"the process group ({dist.get_backend(group)}) cannot send {device.type} tensors; "
                "use nccl for CUDA devices and gloo for the CPU"
            )

    @classmethod
    def to_own_ranks(cls, own_ranks: OwnRanks, device: torch.device, timeout: float) -> Self:
        link = cls(own_ranks.group, device, timeout, own_ranks.bell)
        link.own_ranks = own_ranks
        own_ranks.watcher.on_loss.append(link._state.note_loss)
        return link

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

    # The first rounds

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
                dist.all_reduce(token, dist.ReduceOp.SUM, self.group)
            except RuntimeError as error:
                bound = gpu_named_by(error)
                if bound is None:
                    raise
                return bound
        self.arrived(self.start_to_host(_FIRST_CONTACT, token))
        return self.device

    def meet(self, intent: Mapping[str, Any]) -> None:
        """Makes the first agreement, in which the ranks also learn each other's processes."""
        processes, tokens = zip(*self.agree(intent, offer=(own_process_name(), uuid.uuid4().hex)), strict=True)
        names = [ProcessName(*process) for process in processes]
        self.processes = PeerProcesses({peer: names[peer] for peer in self.peers})
        self.ranks_on_this_host = sum(name.host == names[self.rank].host for name in names)
        if self.group is not None and self.peers and self._bell is None:
            self._bell = StoreBell(self.group.get_group_store(), name=tokens[0])

    # Agreements

    def agree(self, intent: Mapping[str, Any], offer: Any = None, stream: StreamRecord | None = None) -> list[Any]:
        """Returns every rank's `offer`, if all have the same intent. Otherwise it raises, as it does on the others."""
        notes = self._agreed(Note("call", {**intent, "step": "an agreement"}, offer=offer), stream)
        return [note.offer for note in notes]

    def open_request(self, intent: Mapping[str, Any], order: Any, stream: StreamRecord | None = None) -> bool:
        """Is `agree`, but the other ranks may also be following. Returns whether they are, and have got the `order`."""
        notes = self._agreed(Note("call", {**intent, "step": "an opening"}, order=order), stream)
        if stream is not None and not stream.has_started:
            self.log.start(stream)
        self.is_followed = notes[-1].purpose == "follow"
        return self.is_followed

    def _agreed(self, note: Note, stream: StreamRecord | None) -> list[Note]:
        notes = self._share_until_it_counts(note, stream)
        if problem := problem_in(notes):
            raise problem
        return notes

    def fail(self, error: Exception, stream: StreamRecord | None = None) -> NoReturn:
        """Tells the other ranks of `error`, unless they are not waiting for this one, and raises it."""
        if isinstance(error, RankLostError):
            raise error
        if not self.is_broken and not self._followers_have_left:
            text = (str(error) or type(error).__name__)[:_ERROR_CHARACTERS]
            with suppress(StreamEndedError):
                note = Note("fail", error=text.encode(errors="replace").decode(), cause=cause_of(error))
                self._share_until_it_counts(note, stream)
        raise self.with_rank(error)

    def with_rank(self, error: Exception) -> Exception:
        """Returns this rank's own error, with a message that says which rank it is, if the caller has to ask."""
        is_the_only_caller = not self.peers or (self.is_followed and self.rank == 0)
        if is_the_only_caller or not isinstance(error, HalovaeError):
            return error
        return type(error)(f"rank {self.rank}: {error}").with_traceback(error.__traceback__)

    # Closing streams

    def close_streams(self, *streams: StreamRecord) -> None:
        """Ends streams on all ranks. It may be called from a finaliser, so it never raises."""
        for stream in streams:
            if stream.why_ended is None and self.peers:
                self.log.unannounced.append(stream.name)
            stream.end("this rank has closed it")
        # The collector runs at other moments on each rank, even within a round. The next note tells the others.
        if not self.log.unannounced or is_collecting() or self.lock.is_mine or not self._can_still_talk():
            return
        with suppress(RankLostError), self.turn():
            while self.log.unannounced:
                self._share_notes(Note("close"))

    def _can_still_talk(self) -> bool:
        if sys.is_finalizing() or self.lock.is_inherited or self._followers_have_left:
            return False
        if self._is_callers_group:
            try:
                dist.get_backend(self.group)
            except ValueError:  # the caller has destroyed it
                return False
        return True

    # Following rank 0

    @contextmanager
    def following(self) -> Iterator[None]:
        assert self._bell is not None
        with self._bell.listening():
            yield

    def wait_for_rank_0(self) -> bool:
        """Waits, with no limit, until rank 0 comes to the next round. Returns False if it has closed instead."""
        assert self._bell is not None
        try:
            return self._bell.wait(self.log.rounds, self._check_rank_0)
        except RuntimeError as error:  # the store has gone, as it does with rank 0
            raise self._lost([0], "was lost") from error

    def _check_rank_0(self) -> None:
        if self.processes.has_ended(0):
            raise self._lost([0], "was lost")

    def next_order(self) -> Any:
        """Joins the round that rank 0 has come to. Returns its order, or None if the round has none."""
        notes = self._share_notes(Note("follow"))
        if notes is None or problem_in(notes) is not None:
            return None
        return notes[0].order

    def dismiss_followers(self) -> None:
        """Ends the ranks that this one has started. On others, it makes `wait_for_rank_0` return False."""
        if self.own_ranks is not None:
            self.own_ranks.stop()
            self._state.latest_copy = None
            self._followers_have_left = True
        elif isinstance(self._bell, StoreBell) and self.rank == 0 and self._can_still_talk():
            with suppress(RuntimeError):  # the store has gone, and so have its users
                self._followers_have_left = self._bell.close() or self.is_followed
            self._bell = None

    def abandon(self, reason: str) -> None:
        super().abandon(reason)
        if self.own_ranks is not None:
            self.own_ranks.stop()  # so that no GPU is left waiting in a round

    # Rounds of notes

    def _share_until_it_counts(self, note: Note, stream: StreamRecord | None) -> list[Note]:
        note.stream = None if stream is None else stream.name
        while True:
            if stream is not None and stream.why_ended is not None:
                kind = StreamClosedError if stream.was_closed else StreamEndedError
                raise kind(f"the stream has ended, because {stream.why_ended}")
            if notes := self._share_notes(note):
                return notes

    def _share_notes(self, note: Note) -> list[Note] | None:
        """Returns every rank's note after one round, or None if the round is void."""
        note.closed = self.log.unannounced[:_CLOSED_PER_NOTE]
        del self.log.unannounced[: len(note.closed)]
        notes = self._traded(note) if self.peers else [note]
        if self.peers and all(other.purpose == "follow" for other in notes[1:]):
            self.is_followed = True
        return notes if self.log.record(notes) else None

    def _traded(self, note: Note) -> list[Note]:
        text = msgspec.json.encode(note)
        if len(text) > _NOTE_BYTES:
            raise RuntimeError(f"a note to the other ranks may take {_NOTE_BYTES} bytes, found {len(text)}")
        if self.rank == 0 and self._bell is not None:
            with self._guard(_BELL):
                self._bell.ring(self.log.rounds)
        with as_current_gpu(self.device), torch.inference_mode(False):
            self.wait_for_earlier_rounds()
            own_row = torch.frombuffer(bytearray(text.ljust(_NOTE_BYTES)), dtype=torch.uint8)
            rows = self.arrived(self.start_to_host(_AGREEMENT, self.share(_AGREEMENT, own_row)))
        return [msgspec.json.decode(row.numpy().tobytes(), type=Note) for row in rows]
