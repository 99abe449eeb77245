"""Timelines of a model that sees a clip through windows of frames."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from halovae.bundle.traits import Traits
from halovae.runtime.planning.grids import fade
from halovae.runtime.requests.timeline import Cut, Timeline, extended, pad_frames


class _Windowed(Timeline):
    def __init__(self, traits: Traits) -> None:
        assert traits.windows is not None and traits.time_stride is not None
        super().__init__(traits.time_stride)
        self.traits, self.windows = traits, traits.windows


class EncoderWindows(_Windowed):
    """Windows lie end to end. The last latents are dropped, so a clip is padded until they hold no real frame."""

    def cut(self, pieces: Iterable[Tensor]) -> Iterator[Cut]:
        length, total = self.windows.frames, 0
        held = last = None
        for piece in (piece for piece in pieces if piece.shape[2]):
            held, last, total = extended(held, piece), piece[:, :, -1:].clone(), total + piece.shape[2]
            while held.shape[2] >= length:
                chunk, held = held[:, :, :length], held[:, :, length:]
                yield Cut(chunk, held.shape[2] >= length)
            held = held.clone()
        if held is None or last is None:
            return
        if total == 1:
            yield Cut(held, False)
            return
        needed = (self.traits.latent_frames(total) + self.windows.drop) // self.windows.latents
        for index in range(needed - total // length):
            yield Cut(pad_frames(held if held.shape[2] and not index else last, length), False)

    def join(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        held = None
        for result in results:
            if result.shape[2] == 1:  # a still
                yield result
            else:
                held = extended(held, result)
                yield held[:, :, : -self.windows.drop]
                held = held[:, :, -self.windows.drop :]


class DecoderWindows(_Windowed):
    """Windows overlap. Each gives a body, which fades in from the tail of the window before, and a tail."""

    limit: int | None = None  # frames in all, once the clip's end has been seen

    def cut(self, pieces: Iterable[Tensor]) -> Iterator[Cut]:
        span, step = self.windows.span, self.windows.latents
        held, total = None, 0
        for piece in pieces:
            held, total = extended(held, piece), total + piece.shape[2]
            while held.shape[2] >= span:
                chunk, held = held[:, :, :span], held[:, :, step:]
                yield Cut(chunk, held.shape[2] >= span)
            held = held.clone()
        self.limit = self.traits.pixel_frames(total)
        if held is not None and held.shape[2] > (span - step if total >= span else 0):
            yield Cut(pad_frames(held, span), False)

    def join(self, results: Iterable[Tensor]) -> Iterator[Tensor]:
        period = self.windows.latents * self.step
        lead = period - self.windows.frames  # a window's first latent stands for one frame, not for `step`
        tail, done = None, 0
        for frames in results:
            body = (
                frames[:, :, lead:period] if tail is None else fade(tail, frames[:, :, lead:period], -3, tail.shape[2])
            )
            tail = frames[:, :, period + lead :]
            yield body if self.limit is None else body[:, :, : self.limit - done]
            done += self.windows.frames
        if tail is not None and self.limit is not None and self.limit > done:
            yield tail[:, :, : self.limit - done]
