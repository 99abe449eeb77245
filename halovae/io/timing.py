"""When a clip's frames are shown. Latent files record it, so this module needs no media library.

An even clip has only a rate. Any other also has timestamps: int64 microseconds from the first frame, with one for each
frame and then one for the clip's end.
"""

import math
import statistics
from array import array
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import accumulate, count, groupby, islice, pairwise, repeat
from typing import NamedTuple, TypeVar

import numpy as np

Frame = TypeVar("Frame")

_SECOND, _MILLISECOND = 1_000_000, 1_000
_NTSC = Fraction(1000, 1001)
_MATROSKA_RATE_ERROR = 5e-7  # FFmpeg reads its rates as short fractions, such as 19001/317 for 60000/1001
_LONGEST_STEP_BACK = Fraction(1, 4)  # in seconds; a shorter one is a frame out of order
_INTERVALS_TO_SAMPLE = 1000


class Timing(NamedTuple):
    rate: Fraction  # frames per second; for an uneven clip, the rate of an output that needs a constant one
    timestamps: np.ndarray | None = None

    def spans(self) -> Iterator[tuple[Fraction, Fraction]]:
        """Yields when each frame starts and ends, in seconds."""
        if self.timestamps is None:
            return pairwise(index / self.rate for index in count())
        return pairwise(Fraction(int(stamp), _SECOND) for stamp in self.timestamps)

    def on_ticks(
        self, frames: Iterator[np.ndarray], tick: Fraction, fewest_ticks: int = 1
    ) -> Iterator[tuple[np.ndarray, Fraction, Fraction]]:
        """Yields frames with their start and end on a coarse clock. One that would come too soon is left out."""
        held, since, end, shortest = None, Fraction(0), Fraction(0), fewest_ticks * tick
        for frame, span in zip(frames, self.spans(), strict=False):
            start, end = (round(time / tick) * tick for time in span)
            if held is None:
                held = frame
            elif start - since >= shortest:
                yield held, since, start
                held, since = frame, start
        if held is not None:
            yield held, since, max(end, since + shortest)


class Excerpt(NamedTuple):
    """Which frames of a clip are read. A faster clip drops frames down to `rate`, and then the first `frames` count."""

    frames: int | None = None
    rate: Fraction | None = None

    def share(self, rate: Fraction | None) -> float:
        """Returns the share of its frames that a clip of this rate keeps."""
        return 1.0 if self.rate is None or rate is None else min(float(self.rate) / float(rate), 1.0)

    def select(self, frames: Iterator[Frame], rate: Fraction | None) -> Iterator[Frame]:
        """Yields the first frame of each new interval. The sum is of floats, since musubi-tuner's choice is so too."""
        intervals = map(int, accumulate(repeat(self.share(rate)), initial=0.0))
        groups = groupby(zip(intervals, frames, strict=False), key=lambda pair: pair[0])
        return islice((next(group)[1] for _, group in groups), self.frames)

    def length(self, frames: int, rate: Fraction | None) -> int:
        """Returns about how many of a clip's frames are read."""
        kept = 1 + math.floor((frames - 1) * self.share(rate))
        return min(kept, self.frames or kept)

    def timing(self, measured: Timing, rate: Fraction) -> Timing:
        """Returns the timing of the frames that were read. It is even if any were dropped."""
        return Timing(self.rate) if self.rate is not None and self.rate < rate else measured


WHOLE_CLIP = Excerpt()


class Clock:
    """Collects the times of a clip's frames as they are decoded, in 8 bytes each. It takes them in seconds."""

    def __init__(self) -> None:
        self._stamps = array("q")
        self._origin = self._latest = self._end = Fraction(0)

    def add(self, time: Fraction | None, duration: Fraction) -> None:
        """Notes the next frame. One that has no time, or whose clock has started anew, follows the frame before it."""
        time = self._end if time is None else time
        if not self._stamps:
            self._origin = time
        elif time < self._latest - _LONGEST_STEP_BACK:
            self._origin += time - self._end
        self._latest, self._end = time, time + duration
        self._append(time)

    def finish(self, stated_rates: Iterable[Fraction], end: Fraction | None = None) -> Timing:
        """Returns the rate and, if the clip is uneven, the timestamps. A stated rate counts only if the frames have it.

        `end` is for a file that says when its last frame ends.
        """
        stamps, rates = self._stamps, [_exact(rate) for rate in stated_rates]
        if len(stamps) > 1:
            average = Fraction((len(stamps) - 1) * _SECOND, stamps[-1])
            rates += [Fraction(round(average)), round(average / _NTSC) * _NTSC, average.limit_denominator(1001)]
        is_after_last_frame = end is not None and (end - self._origin) * _SECOND > stamps[-1] + _MILLISECOND
        self._append(end if end is not None and is_after_last_frame else self._end)
        for rate in rates:
            if rate > 0 and _is_even(stamps, rate):
                return Timing(rate)
        return Timing(_nominal_rate(stamps, rates), np.frombuffer(stamps, np.int64))

    def _append(self, time: Fraction) -> None:
        stamp = round((time - self._origin) * _SECOND)
        if self._stamps and stamp <= self._stamps[-1]:  # no container takes two frames at one time
            stamp = self._stamps[-1] + _MILLISECOND
        self._stamps.append(stamp)


def _exact(rate: Fraction) -> Fraction:
    ntsc = round(rate / _NTSC) * _NTSC
    return ntsc if abs(ntsc / rate - 1) < _MATROSKA_RATE_ERROR and rate.denominator > 1 else rate


def _is_even(stamps: "array[int]", rate: Fraction) -> bool:
    """Returns whether each frame is at its place but for rounding, and the last is not held for a further frame."""
    period, frames = float(_SECOND / rate), len(stamps) - 1
    # Where a container counts in milliseconds, both the first frame's time and this frame's have been rounded.
    is_in_milliseconds = all(stamps[index] % _MILLISECOND == 0 for index in range(frames))
    slack = _MILLISECOND if is_in_milliseconds else _MILLISECOND / 2
    if stamps[-1] - stamps[-2] >= max(2 * period - slack, period + 2 * slack):
        return False
    return all(abs(stamps[index] - index * period) < slack for index in range(frames))


def _nominal_rate(stamps: "array[int]", rates: list[Fraction]) -> Fraction:
    """Returns the rate for an output that needs a constant one: the first that is near the usual rate, or above it."""
    frames = len(stamps) - 1
    sample = range(0, frames, 1 + frames // _INTERVALS_TO_SAMPLE)
    usual = Fraction(_SECOND, statistics.median_low(stamps[index + 1] - stamps[index] for index in sample))
    return next((rate for rate in rates if 0.95 <= rate / usual <= 2.1), usual)
