"""Takes a batch of whole clips through the ranks. All is known at the start, so the host runs ahead of the device.

The ranks agree before the first chunk and after the last, and take all their memory before the first agreement. In
between, the host reads each chunk's verdict only once it has enqueued the next. So a rank that fails still takes part
in the messages of a chunk or two, until all ranks have seen its report and stop together. If it has only run out of
memory, they all start again with smaller plans, once.
"""

import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from halovae._util.signals import HeldInterrupt
from halovae.errors import AllocationError, RankError
from halovae.runtime.execution.executor import explained
from halovae.runtime.ranks.gathering import Gathering
from halovae.runtime.ranks.verdicts import Verdict
from halovae.runtime.ranks.wire import HostCopy
from halovae.runtime.requests import phases
from halovae.runtime.requests.chunk_runner import Capacity
from halovae.runtime.requests.feeding import Feeder
from halovae.runtime.requests.host_copies import beside_the_current_stream
from halovae.runtime.requests.tasks import Task
from halovae.runtime.requests.timeline import Chunk, Timeline

ProgressHook: TypeAlias = Callable[[int, int], object]  # takes the steps that are done, and the steps in all


class WholeClips:
    """One call of `decode` or `encode`."""

    def __init__(
        self,
        task: Task,
        is_followed: bool,
        clips: Tensor,
        result: Tensor | None,
        progress: ProgressHook | None,
        held: HeldInterrupt,
    ) -> None:
        """`result` is None on a rank that gets none. An interrupt that is `held` cancels the call."""
        self.task, self.executor, self.is_followed = task, task.executor, is_followed
        self.clips, self.result, self.progress, self.held = clips, result, progress, held
        self.runner = task.new_runner(is_followed)
        self.intent = {**task.intent, "shape": list(clips.shape)}
        self._has_run_out = False  # of memory

    def steps_of(self, chunk: Chunk) -> int:
        return 1 if chunk.program is None else self.executor.manifest.parts[self.task.part].length(chunk.program)

    def deserves_another_try(self, error: Exception) -> bool:
        return isinstance(error, AllocationError) and not self._has_run_out

    def run(self) -> None:
        """Runs as many groups of items as can have one size. If some items are left, it does the same with those."""
        done = 0
        while done < len(self.clips):
            try:
                with closing(self.runner):
                    done = self._agreed_groups(done).run()
            except phases.TryAgainWithLess as signal:
                traceback.clear_frames(signal.__traceback__)  # they hold the memory of the first try
                self._has_run_out = True
                self.runner.use_less_memory()
                self.executor.recover_memory()

    def _agreed_groups(self, first_item: int) -> "_EqualGroups":
        executor = self.executor
        most = Capacity(items=len(self.clips) - first_item)
        while True:
            with executor.on_stream():
                try:
                    groups = _EqualGroups(self, first_item, most)
                    own = groups.capacity
                except Exception as error:
                    failure, own = explained(error, executor.device), None
                    if not self.deserves_another_try(failure):
                        executor.link.fail(failure)
                capacities = phases.agree(executor, self.runner, self.intent, own)
            if len(set(capacities)) == 1:
                return groups
            # The ranks differ in what they have room for, so all plan again for the least.
            most = Capacity(*map(min, zip(*capacities, strict=True)))
            del groups
            self.runner.close()


class _EqualGroups:
    """Groups of items that run one after another, in the same memory. The constructor takes that memory."""

    def __init__(self, call: WholeClips, first_item: int, most: Capacity) -> None:
        self._call, self._executor, self._link = call, call.executor, call.executor.link
        self.capacity = call.runner.open(call.clips[first_item:], most)
        items = self.capacity.items
        self._starts = range(first_item, len(call.clips) - items + 1, items)
        self._first_group = self._divide(first_item)
        self._feeder = Feeder(call.executor, call.task.dtype, call.is_followed)
        self._gatherings: dict[Hashable, Gathering] = {}
        for chunk in self._first_group[1]:
            if _kind_of(chunk) not in self._gatherings:
                self._gatherings[_kind_of(chunk)] = Gathering(self._link, call.runner.reserve(chunk))
                self._feeder.reserve(chunk.frames)
        self._steps = sum(map(call.steps_of, self._first_group[1]))  # of one item

        self._unread: Verdict | None = None  # of the latest chunk
        self._failure: Exception | None = None  # on this rank
        self._error: Exception | None = None  # from the first bad verdict, which stops all ranks at the same chunk

    def run(self) -> int:
        """Returns the number of the first item that is left."""
        end = self._starts[-1] + self.capacity.items
        try:
            for start in self._starts:
                if not self._has_stopped:
                    self._run_group(start)
            self._read_verdict()
            if end == len(self._call.clips) and self._error is None:
                self._report_progress(end * self._steps)
        except BaseException:
            self._link.abandon(f"rank {self._link.rank} was interrupted in a clip")
            raise
        with self._executor.on_stream():
            if self._failure is not None and not self._call.deserves_another_try(self._failure):
                self._link.fail(self._failure)
            have_run_out = self._link.agree({**self._call.intent, "items done": end}, offer=self._failure is not None)
        if any(have_run_out):
            raise phases.TryAgainWithLess
        if self._error is not None:
            raise self._error
        return end

    @property
    def _has_stopped(self) -> bool:
        is_alone = not self._link.peers
        return self._error is not None or (is_alone and self._failure is not None)

    def _divide(self, start: int) -> tuple[Timeline, list[Chunk]]:
        """Returns a group's chunks, which are views but for a padded end."""
        length = self.capacity.chunk_length  # a closure over `self` would keep the result alive, in a cycle
        timeline = self._call.task.new_timeline(lambda: length, is_still=self._call.clips.shape[2] == 1)
        return timeline, list(timeline.chunks([self._call.clips[start : start + self.capacity.items]]))

    def _run_group(self, start: int) -> None:
        timeline, chunks = self._first_group  # whose shapes are all that a rank needs, once it has failed
        if start != self._starts[0] and self._failure is None:
            try:
                timeline, chunks = self._divide(start)
            except Exception as error:
                self._fail(error)
        self._call.runner.restart()

        results = self._results(chunks, start)
        result = self._call.result
        if result is not None and self._failure is None:
            try:
                self._collect(timeline.outputs(results), result[start : start + self.capacity.items])
            except RankError:
                raise  # a peer is lost
            except Exception as error:
                self._fail(error)
        for _ in results:  # the other ranks need this one's messages, whatever becomes of its results
            pass

    def _collect(self, outputs: Iterator[Tensor], result: Tensor) -> None:
        """Lays the outputs end to end in `result`."""
        done = 0
        arriving: list[tuple[Tensor, HostCopy]] = []  # each copy to the host, after its place in the result
        for frames in map(self._call.task.finished, outputs):
            place = result[:, :, done : done + frames.shape[2]]
            done += frames.shape[2]
            if result.is_cpu and not frames.is_cpu:
                arriving.append((place, self._start_to_host(frames)))
            else:
                place.copy_(frames)
            if len(arriving) > 1:  # the device has the next chunk, so it does not idle while the host copies this one
                self._put_in_place(*arriving.pop(0))
        for place, copy in arriving:
            self._put_in_place(place, copy)
        if done != result.shape[2] and self._error is None:
            raise RuntimeError(f"the result must have {result.shape[2]} frames, and the chunks made {done}")

    def _start_to_host(self, frames: Tensor) -> HostCopy:
        """On a GPU the copy has a stream of its own, so that the next chunk need not wait for it."""
        title = "the result of a chunk"
        if self._executor.stream is None:
            return self._link.start_to_host(title, frames)
        kept = frames.clone()  # the next chunk overwrites `frames`
        with beside_the_current_stream(self._copy_stream, [kept]):
            return self._link.start_to_host(title, kept)

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._executor.device)

    def _put_in_place(self, place: Tensor, copy: HostCopy) -> None:
        place.copy_(self._link.arrived(copy))

    def _results(self, chunks: list[Chunk], start: int) -> Iterator[Tensor]:
        """Runs the chunks, and yields their results unchecked. Each is valid until the next is asked for."""
        done = start * self._steps
        for chunk in chunks:
            self._report_progress(done)
            if self._has_stopped:
                return
            result = self._run_chunk(chunk)
            done += self.capacity.items * self._call.steps_of(chunk)
            if result is not None:
                yield result

    def _run_chunk(self, chunk: Chunk) -> Tensor | None:
        gathering, result = self._gatherings[_kind_of(chunk)], None
        with self._executor.on_stream():
            try:
                verdict = phases.compute_and_gather(
                    self._executor, self._call.runner, chunk, self._feeder, gathering, self._failure
                )
            except Exception:
                self._link.abandon(f"rank {self._link.rank} could not finish a chunk's messages")
                raise
            self._failure = verdict.failure
            try:
                result = gathering.result() if self._failure is None else None
            except Exception as error:
                self._fail(error)
        self._read_verdict()
        self._unread = verdict
        return result

    def _read_verdict(self) -> None:
        if self._unread is not None and self._error is None:
            self._error = self._unread.error()

    def _report_progress(self, done: int) -> None:
        """Is also the point at which a call is cancelled, by its hook or by Ctrl-C."""
        call = self._call
        if self._failure is not None or self._error is not None:
            return
        try:
            if call.progress is not None:
                call.progress(done, len(call.clips) * self._steps)
        except Exception as error:
            self._failure = error
        except BaseException as error:
            call.held.error = error
        if call.held.error is not None:
            self._failure = RankError("the call was interrupted")

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = explained(error, self._executor.device)


def _kind_of(chunk: Chunk) -> Hashable:
    """Chunks of one kind need the same memory."""
    return chunk.frames.shape, None if chunk.program is None else chunk.program.name
