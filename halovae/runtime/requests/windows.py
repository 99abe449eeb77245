"""The timelines of a model that sees a clip through windows of frames. Each chunk is one window."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.runtime.requests.blending import fade
from halovae.runtime.requests.timeline import Chunk, PendingFrames, pad_frames

_TIME = 2  # the axis of frames


class EncoderWindows:
    """Windows lie end to end. A clip's last latents are dropped, so it is padded until those hold no real frame."""

    def __init__(self, traits: Traits) -> None:
        assert traits.windows is not None
        self._traits, self._windows = traits, traits.windows

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        length = self._windows.frames
        pending, total, last_frame = PendingFrames(), 0, None
        for frames in inputs:
            if frames.shape[_TIME] == 0:
                continue
            pending.append(frames)
            total += frames.shape[_TIME]
            last_frame = frames[:, :, -1:].clone()
            while len(pending) >= length:
                window = pending.take(length)
                yield Chunk(window, next_is_ready=len(pending) >= length)
            pending.copy_from_caller()
        if last_frame is None:
            return
        if total == 1:  # a still has a program of its own, and needs no window
            yield Chunk(last_frame, next_is_ready=False)
            return

        windows_needed = (self._traits.latent_frames(total) + self._windows.drop) // self._windows.latents
        for _ in range(total // length, windows_needed):
            rest = pending.take(len(pending)) if len(pending) > 0 else last_frame
            yield Chunk(pad_frames(rest, length), next_is_ready=False)

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        """Holds back the last latents of each window, which are dropped if no window follows."""
        pending = PendingFrames()
        for latents in results:
            is_still = latents.shape[_TIME] == 1
            if is_still:
                yield latents
            else:
                pending.append(latents)
                yield pending.take(len(pending) - self._windows.drop)


class DecoderWindows:
    """Windows overlap. Each decodes to a body and a tail, and the next window's body fades in from that tail."""

    def __init__(self, traits: Traits) -> None:
        assert traits.windows is not None and traits.time_stride is not None
        self._traits, self._windows, self._time_stride = traits, traits.windows, traits.time_stride
        self._total_frames: int | None = None  # of the decoded clip, once the end of its latents has been seen

    def chunks(self, inputs: Iterable[Tensor]) -> Iterator[Chunk]:
        span = self._windows.span
        overlap = span - self._windows.latents
        pending, total = PendingFrames(), 0
        for latents in inputs:
            pending.append(latents)
            total += latents.shape[_TIME]
            while len(pending) >= span:
                window = pending.take(span, keep=overlap)
                yield Chunk(window, next_is_ready=len(pending) >= span)
            pending.copy_from_caller()
        self._total_frames = self._traits.pixel_frames(total)

        already_decoded = overlap if total >= span else 0
        if len(pending) > already_decoded:
            yield Chunk(pad_frames(pending.take(len(pending)), span), next_is_ready=False)

    def outputs(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        # The decoder makes `time_stride` frames of every latent, but the first latent of a body or a tail stands for
        # one frame only. So each starts with some spare frames.
        body_end = self._windows.latents * self._time_stride
        spare = body_end - self._windows.frames
        tail, done = None, 0
        for frames in results:
            body = frames[:, :, spare:body_end]
            if tail is not None:
                body = fade(tail, body, _TIME, tail.shape[_TIME])
            tail = frames[:, :, body_end + spare :]
            yield self._without_padding(body, done)
            done += self._windows.frames
        if tail is not None and self._total_frames is not None and done < self._total_frames:
            yield self._without_padding(tail, done)

    def _without_padding(self, frames: Tensor, done: int) -> Tensor:
        if self._total_frames is None:
            return frames
        return frames[:, :, : self._total_frames - done]
