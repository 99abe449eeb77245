"""The stream that `VAE.open_stream` returns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, Self, TypeVar, cast

from torch import Tensor

from halovae.errors import InputError, reporting_memory
from halovae.runtime.ranks.transport import TurnLock
from halovae.runtime.streams import Stream

Result = TypeVar("Result")


class PushStream(Generic[Result]):
    """One clip, which the caller pushes through a part piece by piece.

    A decoder's results are tensors, and an encoder's are posteriors. A rank that gets no results gets None. A push or
    a fork that is refused leaves the stream as it was. Any other error ends it on all ranks.
    """

    def __init__(self, stream: Stream, wrap: Callable[[Tensor], Result]) -> None:
        """`wrap` makes a result of a part's output."""
        self._stream, self._wrap = stream, wrap
        self._lock = TurnLock(survives_fork=True)  # the VAE's own lock is free between two chunks of one call

    @reporting_memory()
    def push(self, x: Tensor) -> Result:
        """Takes the clip's next frames, of any number. Returns all that can be made now, which may be no frames."""
        output = None
        with self._call():
            with self._closing_on_error(unless_refused=True):
                frames = self._stream.admit(x)
            with self._closing_on_error():
                output = self._stream.push(frames)
        return self._result(output)

    @reporting_memory()
    def finish(self) -> Result:
        """Ends the clip and the stream. Returns the frames that a delay line, a window or a padded end still holds."""
        output = None
        with self._call(), self._closing_on_error():
            output = self._stream.finish()
            self._stream.close()
        return self._result(output)

    @reporting_memory()
    def fork(self) -> "PushStream[Result]":
        """Returns an independent stream with the same past. It has a copy of the caches, within the VAE's memory."""
        with self._lock, self._closing_on_error(unless_refused=True):
            self._check_open()
            return PushStream(self._stream.fork(), self._wrap)

    def close(self) -> None:
        """Ends the stream on all ranks, and gives back its memory. Frames that it still holds are dropped."""
        with self._lock:
            self._stream.close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._lock, self._stream.ending_quietly():
            self._check_open()
            yield

    def _check_open(self) -> None:
        record = self._stream.record
        if record.why_ended is not None and not record.was_closed:  # another rank's closing is for the stream to report
            raise InputError(f"this stream has ended, because {record.why_ended}; open another")

    @contextmanager
    def _closing_on_error(self, unless_refused: bool = False) -> Iterator[None]:
        """Closes the stream if the block fails, since frames may be lost. An interrupt never counts as a refusal."""
        try:
            yield
        except BaseException as error:
            is_refusal = isinstance(error, Exception) and self._stream.record.why_ended is None
            if not (unless_refused and is_refusal):
                self._stream.close()
            raise

    def _result(self, output: Tensor | None) -> Result:
        return cast(Result, None if output is None else self._wrap(output))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._stream.close()
