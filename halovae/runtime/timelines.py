"""Divides a clip in time: its input into the chunks that a part takes, and their results into its output."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halovae.bundle.manifest import Part, Program
from halovae.bundle.traits import EndToEndFrames, OverlappingFrames, PartName, SegmentedFrames, Traits, Windows
from halovae.errors import InputError

_TIME = 2  # the axis of frames


class Chunk(NamedTuple):
    """The frames that go through a part together."""

    frames: Tensor  # (B, C, T, H, W)
    step: int  # the clip's steps before it. A step is a latent frame, a window or a segment.
    next_is_ready: bool  # the next chunk can follow without waiting for the caller
    program: Program | None = None  # None for a window, which may take several
    length: int = 1  # in steps
    flush: int = 0  # 1, 2, ... for the steps after a clip's end that empty a delay line; that of the chunk's last


class Timeline(ABC):
    """How one clip is divided in time. Frames may arrive in tensors of any lengths."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self.longest = 1  # the steps that a chunk may have. A stream learns that with its first chunk.
        self._pending = _FrameQueue()
        self._input_frames = 0  # that have arrived
        self._steps = 0  # of the chunks so far
        self._last_frame = torch.empty(0)

    def fork(self) -> Self:
        """Returns a timeline with the same past. They share their frames, which neither changes in place."""
        twin = copy(self)
        twin._pending = copy(self._pending)
        return twin

    def chunks_of(self, frames: Tensor) -> Iterator[Chunk]:
        """Yields the chunks that the clip's next frames complete. It takes the frames in only when it is iterated."""
        if frames.shape[_TIME] == 0:
            return
        self._pending.append(frames)
        self._input_frames += frames.shape[_TIME]
        if self._repeats_the_last_frame:
            self._last_frame = frames[:, :, -1:].clone()
        yield from self._complete_chunks()
        self._pending.copy_from_caller()

    def finish(self) -> Iterator[Chunk]:
        """Yields the chunks that are left at the clip's end. Copies of its last frame fill them."""
        if self._input_frames > 0:
            yield from self._last_chunks()

    @abstractmethod
    def frames_made_of(self, input_frames: int) -> int:
        """Returns the frames of output that a clip has given once this many have arrived, and before its end."""

    @abstractmethod
    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        """Returns the clip's frames that a chunk's result completes, if asked `by_step` in a tensor for each step."""

    def last_outputs(self) -> list[Tensor]:
        """Returns the frames that are still held back after the last chunk's."""
        return []

    def in_single_steps(self, chunk: Chunk) -> list[Chunk]:
        """Returns chunks of one step that do the same work."""
        return [chunk]

    @property
    def _repeats_the_last_frame(self) -> bool:
        """Whether a chunk may be nothing but copies of it."""
        return False

    @abstractmethod
    def _complete_chunks(self) -> Iterator[Chunk]: ...

    @abstractmethod
    def _last_chunks(self) -> Iterator[Chunk]: ...

    def _rest(self, length: int) -> Tensor:
        """Takes the pending frames, padded to `length`."""
        return pad_frames(self._pending.take(len(self._pending)) if len(self._pending) else self._last_frame, length)

    def _window(self, frames: Tensor, next_is_ready: bool = False) -> Chunk:
        self._steps += 1
        return Chunk(frames, self._steps - 1, next_is_ready)


class ClipLength(NamedTuple):
    """What is known in advance of a clip's length. It matters to only some models."""

    frames: int | None = None  # of input
    is_padded: bool = False  # copies of its last frame are to make it a length that decodes to all its frames


UNKNOWN_LENGTH = ClipLength()


def timeline_for(traits: Traits, name: PartName, part: Part, length: ClipLength) -> Timeline:
    if isinstance(traits.frames, OverlappingFrames):
        return OverlappingSegments(traits, traits.frames, name, part, length)
    if isinstance(traits.frames, EndToEndFrames):
        return EndToEndSegments(traits, traits.frames, name, part, length)
    if traits.cycle is not None:
        return EncoderCycle(traits, name, part) if name == "encoder" else DecoderCycle(traits, name, part)
    if traits.pairs_frames and name == "decoder":
        return DecoderOfPairs(traits, part, length)
    if traits.windows is None:
        return CausalTimeline(traits, name, part, length.is_padded)
    return EncoderWindows(traits) if name == "encoder" else DecoderWindows(traits)


def segment_programs(traits: Traits, name: PartName, part: Part, input_frames: int) -> list[Program]:
    """Returns the programs that a clip's segments take, each once, and none for a model that has no segments."""
    frames = traits.segmented
    if frames is None:
        return []
    spans = frames.spans(name, input_frames)
    if frames.segments.overlap:
        return [part.opening(length) for length in sorted(set(map(len, spans)))]
    return [part.opening(len(spans[0])), part.programs[-1]][: len(spans)]


class CausalTimeline(Timeline):
    """Gives each chunk the longest program whose frames are at hand, and never waits for more.

    A part that looks ahead is a delay line. Its first output frames are not the clip's, and the steps of a flush
    bring out the last ones.
    """

    def __init__(self, traits: Traits, name: PartName, part: Part, is_padded: bool = False) -> None:
        super().__init__(traits)
        self._name, self._part, self._is_padded = name, part, is_padded
        self._steady = part.programs[-1]

    @property
    def _repeats_the_last_frame(self) -> bool:
        return self._part.delay > 0 or self._traits.encoder_lookahead > 0

    def _complete_chunks(self) -> Iterator[Chunk]:
        while self._has_a_chunk():
            step, program = self._next_program(len(self._pending))
            frames = self._pending.take(program.input_frames)
            yield Chunk(frames, step, self._has_a_chunk(), program, self._steps - step)

    def _last_chunks(self) -> Iterator[Chunk]:
        steps_of_clip = self._traits.covered_latent_frames(self._name, self._input_frames)
        if self._is_padded:
            steps_of_clip = self._traits.latent_frames(self._input_frames)
        steps = steps_of_clip + self._part.output_period.last_flush
        while self._steps < steps:
            frames_to_flush = steps - self._steps if self._steps >= steps_of_clip else 0  # one for each step
            step, program = self._next_program(frames_to_flush)
            length, flush = self._steps - step, max(self._steps - steps_of_clip, 0)
            yield Chunk(self._rest(program.input_frames), step, self._steps < steps, program, length, flush)

    def _has_a_chunk(self) -> bool:
        return len(self._pending) >= self._part.program(self._steps).input_frames

    def _next_program(self, frames_at_hand: int) -> tuple[int, Program]:
        """Counts a chunk's steps as taken. Returns the first of them, and the chunk's program."""
        step, longest = self._steps, self._part.longest_worth_running(self._input_frames, self.longest)
        program = self._part.program(step, frames_at_hand, longest)
        self._steps += self._part.length(program)
        return step, program

    def frames_made_of(self, input_frames: int) -> int:
        made = 0
        for program in self._part.programs[:-1]:
            if input_frames < program.input_frames:
                return made
            input_frames -= program.input_frames
            made += program.output_frames
        made += input_frames // self._steady.input_frames * self._steady.output_frames
        return max(made - self._part.delay, 0)

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        pieces = result.chunk(chunk.length, _TIME) if by_step and chunk.length > 1 else (result,)
        if not self._part.delay:
            return list(pieces)
        start = chunk.step * self._steady.output_frames - self._part.delay  # the place in the clip of the next piece
        end = self._traits.pixel_frames(self._input_frames)  # so far; only a flush gets there
        within_the_clip = []
        for piece in pieces:
            frames = piece[:, :, max(-start, 0) : max(end - start, 0)]
            start += piece.shape[_TIME]
            if frames.shape[_TIME] > 0:
                within_the_clip.append(frames)
        return within_the_clip

    def in_single_steps(self, chunk: Chunk) -> list[Chunk]:
        if chunk.length == 1:
            return [chunk]
        first_flush = chunk.flush - chunk.length + 1
        return [
            Chunk(frames, chunk.step + index, False, self._steady, flush=max(first_flush + index, 0))
            for index, frames in enumerate(chunk.frames.chunk(chunk.length, _TIME))
        ]


class EncoderCycle(CausalTimeline):
    """Gives each window the programs of a clip of its own. No chunk lies across two windows."""

    @property
    def _repeats_the_last_frame(self) -> bool:
        return True

    @property
    def _cycle(self) -> Windows:
        assert self._traits.cycle is not None
        return self._traits.cycle

    def _has_a_chunk(self) -> bool:
        return len(self._pending) >= self._part.program(self._steps % self._cycle.latents).input_frames

    def _next_program(self, frames_at_hand: int) -> tuple[int, Program]:
        step, place = self._steps, self._steps % self._cycle.latents
        program = self._part.program(place, frames_at_hand, min(self.longest, self._cycle.latents - place))
        self._steps += self._part.length(program)
        return step, program

    def frames_made_of(self, input_frames: int) -> int:
        windows, rest = divmod(input_frames, self._cycle.frames)
        return windows * self._cycle.latents + super().frames_made_of(rest)


class DecoderCycle(CausalTimeline):
    """Keeps only the last frame that a window's first latent frame makes. The first program does that by itself."""

    def frames_made_of(self, input_frames: int) -> int:
        return self._traits.pixel_frames(input_frames)

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        assert self._traits.cycle is not None
        period, pieces = self._traits.cycle.latents, result.chunk(chunk.length, _TIME)
        return [piece if step % period else piece[:, :, -1:] for step, piece in enumerate(pieces, chunk.step)]


class DecoderOfPairs(CausalTimeline):
    """Keeps only the last frame of the first chunk, unless the clip's length is even."""

    def __init__(self, traits: Traits, part: Part, length: ClipLength) -> None:
        super().__init__(traits, "decoder", part)
        if length.frames is None:
            raise InputError(
                f"the frames that this {traits.title} gives depend on the clip's length; "
                "give the stream the `length` of its input in frames"
            )
        self._spare = length.frames * self._steady.output_frames - traits.pixel_frames(length.frames)

    def frames_made_of(self, input_frames: int) -> int:
        return max(super().frames_made_of(input_frames) - self._spare, 0)

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        return super().outputs(chunk, result[:, :, self._spare :] if chunk.step == 0 else result, by_step)


class EncoderWindows(Timeline):
    """Gives windows that lie end to end. The last latents are dropped, so it pads until those hold no real frame."""

    def __init__(self, traits: Traits) -> None:
        super().__init__(traits)
        assert traits.windows is not None
        self._windows = traits.windows
        self._held_back = _FrameQueue()  # the last latents of a window, which are dropped if no window follows

    def fork(self) -> Self:
        twin = super().fork()
        twin._held_back = copy(self._held_back)
        return twin

    @property
    def _repeats_the_last_frame(self) -> bool:
        return True

    def _complete_chunks(self) -> Iterator[Chunk]:
        length = self._windows.frames
        while len(self._pending) >= length:
            window = self._pending.take(length)
            yield self._window(window, next_is_ready=len(self._pending) >= length)

    def _last_chunks(self) -> Iterator[Chunk]:
        if self._input_frames == 1:  # a still has a program of its own, and needs no padding
            yield self._window(self._last_frame)
            return
        windows = (self._traits.latent_frames(self._input_frames) + self._windows.drop) // self._windows.latents
        while self._steps < windows:
            yield self._window(self._rest(self._windows.frames))

    def frames_made_of(self, input_frames: int) -> int:
        return max(input_frames // self._windows.frames * self._windows.latents - self._windows.drop, 0)

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        if result.shape[_TIME] == 1:  # a still
            return [result]
        if chunk.step == 0:
            self._held_back = _FrameQueue()
        self._held_back.append(result)
        return [self._held_back.take(len(self._held_back) - self._windows.drop)]


class DecoderWindows(Timeline):
    """Gives windows that overlap. Each decodes to a body and a tail, and the next body fades in from that tail."""

    def __init__(self, traits: Traits) -> None:
        super().__init__(traits)
        assert traits.windows is not None and traits.time_stride is not None
        self._windows, self._time_stride = traits.windows, traits.time_stride
        self._overlap = self._windows.span - self._windows.latents
        self._tail = torch.empty(0)  # of the latest window

    def _complete_chunks(self) -> Iterator[Chunk]:
        span = self._windows.span
        while len(self._pending) >= span:
            window = self._pending.take(span, keep=self._overlap)
            yield self._window(window, next_is_ready=len(self._pending) >= span)

    def _last_chunks(self) -> Iterator[Chunk]:
        already_decoded = self._overlap if self._steps > 0 else 0
        if len(self._pending) > already_decoded:
            yield self._window(self._rest(self._windows.span))

    def frames_made_of(self, input_frames: int) -> int:
        return max(input_frames - self._overlap, 0) // self._windows.latents * self._windows.frames

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        # The decoder makes `time_stride` frames of every latent, but the first latent of a body or a tail stands for
        # one frame only. So each starts with some spare frames.
        body_end = self._windows.latents * self._time_stride
        spare = body_end - self._windows.frames
        body = result[:, :, spare:body_end]
        if chunk.step > 0:
            body = fade(self._tail, body, _TIME, self._tail.shape[_TIME])
        self._tail = result[:, :, body_end + spare :]
        return self._without_padding(body, chunk.step)

    def last_outputs(self) -> list[Tensor]:
        return self._without_padding(self._tail, self._steps)

    def _without_padding(self, frames: Tensor, windows_before: int) -> list[Tensor]:
        left = self._traits.pixel_frames(self._input_frames) - windows_before * self._windows.frames
        return [frames[:, :, :left]] if left > 0 else []


class _SegmentTimeline(Timeline):
    """Gives the segments that a model is defined on, each with the program for just its length."""

    def __init__(self, traits: Traits, frames: SegmentedFrames, name: PartName, part: Part, length: ClipLength) -> None:
        super().__init__(traits)
        self._frames, self._name, self._part, self._length = frames, name, part, length
        self._step = frames.step_frames(name)

    @property
    def _repeats_the_last_frame(self) -> bool:
        return self._length.is_padded

    def _last_chunks(self) -> Iterator[Chunk]:
        if self._length.is_padded:
            missing = self._frames.padded_frames(self._input_frames) - self._input_frames
            self._pending.append(self._last_frame.expand(-1, -1, missing, -1, -1))
            yield from self._complete_chunks()
        if len(self._pending) > 0:
            yield self._segment(self._pending.take(len(self._pending)), next_is_ready=False)

    def _segment(self, frames: Tensor, next_is_ready: bool) -> Chunk:
        has_caches = self._steps > 0 and not self._frames.segments.overlap
        program = self._part.programs[-1] if has_caches else self._part.opening(frames.shape[_TIME])
        return self._window(frames, next_is_ready)._replace(program=program)


class OverlappingSegments(_SegmentTimeline):
    """Each segment but the first loses its first frame of output, and then fades in from the end of the one before.

    A full segment is never the last: what it shares with the next is a segment too, if the clip ends there.
    """

    def __init__(
        self, traits: Traits, frames: OverlappingFrames, name: PartName, part: Part, length: ClipLength
    ) -> None:
        super().__init__(traits, frames, name, part, length)
        self._full, self._step_outputs = frames.full_frames(name), frames.step_outputs(name)
        self._tail = torch.empty(0)  # of the latest segment

    def _complete_chunks(self) -> Iterator[Chunk]:
        while len(self._pending) >= self._full:
            frames = self._pending.take(self._full, keep=self._full - self._step)
            yield self._segment(frames, next_is_ready=len(self._pending) >= self._full)

    def frames_made_of(self, input_frames: int) -> int:
        full_segments = max(input_frames - self._full + self._step, 0) // self._step
        return 1 + full_segments * self._step_outputs if full_segments else 0

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        end = 1 + self._step_outputs
        body = result[:, :, :end]
        if chunk.step > 0:
            body = fade(self._tail, body[:, :, 1:], _TIME, self._tail.shape[_TIME])
        self._tail = result[:, :, end:].clone()  # the next chunk may overwrite the result
        return [body]


class EndToEndSegments(_SegmentTimeline):
    """The first segment takes the frames that are left over, so the clip's length must be known before it runs."""

    def __init__(self, traits: Traits, frames: EndToEndFrames, name: PartName, part: Part, length: ClipLength) -> None:
        super().__init__(traits, frames, name, part, length)
        if length.is_padded:
            self._first = self._step + 1
        elif length.frames is not None:
            self._first = len(frames.spans(name, length.frames)[0])
        else:
            other_way = ", or pad=True" if name == "encoder" else ""
            raise InputError(
                f"how {traits.title} divides a clip depends on the clip's length, and changes the result; "
                f"give the stream the `length` of its input in frames{other_way}"
            )

    @property
    def _next_length(self) -> int:
        return self._step if self._steps > 0 else self._first

    def _complete_chunks(self) -> Iterator[Chunk]:
        while len(self._pending) >= self._next_length:
            frames = self._pending.take(self._next_length)
            yield self._segment(frames, next_is_ready=len(self._pending) >= self._step)

    def frames_made_of(self, input_frames: int) -> int:
        if input_frames < self._first:
            return 0
        return self._traits.output_frames(self._name, input_frames - (input_frames - self._first) % self._step)

    def outputs(self, chunk: Chunk, result: Tensor, by_step: bool) -> list[Tensor]:
        return [result]


class _FrameQueue:
    """Frames that have arrived and are not used up yet."""

    def __init__(self) -> None:
        self._frames = torch.empty(0, 0, 0, 0, 0)

    def __len__(self) -> int:
        return self._frames.shape[_TIME]

    def append(self, frames: Tensor) -> None:
        if len(self) > 0:
            frames = torch.cat([self._frames.to(frames.device), frames], dim=_TIME)
        self._frames = frames

    def take(self, count: int, keep: int = 0) -> Tensor:
        """Returns the first `count` frames. The last `keep` of them also stay in the queue."""
        taken = self._frames[:, :, :count]
        self._frames = self._frames[:, :, count - keep :]
        return taken

    def copy_from_caller(self) -> None:
        """Copies the frames out of the caller's tensor, which the caller may reuse for its next ones."""
        self._frames = self._frames.clone()


def pad_frames(x: Tensor, length: int) -> Tensor:
    """Repeats the last frame until there are `length`."""
    padding = x[:, :, -1:].expand(-1, -1, length - x.shape[_TIME], -1, -1)
    return torch.cat([x, padding], dim=_TIME)


def fade(previous: Tensor, current: Tensor, dim: int, length: int) -> Tensor:
    """Returns a copy of `current` whose first `length` entries along `dim` fade in from the last of `previous`."""
    length = min(length, previous.shape[dim], current.shape[dim])
    shape = [1] * current.ndim
    shape[dim] = length
    weights = (torch.arange(length, device=current.device) / length).to(current.dtype).view(shape)
    result = current.clone()
    result.narrow(dim, 0, length).lerp_(previous.narrow(dim, -length, length), 1 - weights)
    return result
