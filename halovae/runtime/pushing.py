"""The stream that `VAE.open_stream` returns."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self, TypeVar, cast

from torch import Tensor

from halovae.errors import InputError, reporting_memory
from halovae.runtime.ranks.protocol import StreamClosedError
from halovae.runtime.ranks.transport import Transport
from halovae.runtime.streams import Stream

Result = TypeVar("Result")


class PushStream(Generic[Result]):
    """One clip, which the caller pushes through a part piece by piece.

    A decoder's results are tensors, and an encoder's are posteriors. A rank that gets no results gets None. A push or
    a fork that is refused leaves the stream as it was. Any other error ends it on all ranks.
    """

    def __init__(self, stream: Stream, transport: Transport, wrap: Callable[[Tensor], Result]) -> None:
        """`wrap` makes a result of a part's output."""
        self._stream, self._transport, self._wrap = stream, transport, wrap
        self._why_ended: str | None = None  # if a call of this object has ended it

    def push(self, x: Tensor) -> Result:
        """Takes the clip's next frames, of any number. Returns all that can be made now, which may be no frames."""
        with self._call():
            with self._ending_on_error(unless_refused=True):
                push = self._stream.admit(x)
            with self._ending_on_error():
                return self._result(self._stream.push(push))
        return self._result(None)  # the stream has ended quietly

    def finish(self) -> Result:
        """Ends the clip and the stream. Returns the frames that a delay line, a window or a padded end still holds."""
        with self._call(), self._ending_on_error():
            output = self._stream.finish()
            self._why_ended = "it is complete"
            return self._result(output)
        return self._result(None)  # the stream has ended quietly

    def fork(self) -> Self:
        """Returns an independent stream with the same past. It has a copy of the caches, within the VAE's memory."""
        with self._call(), self._ending_on_error(unless_refused=True):
            return type(self)(self._stream.fork(), self._transport, self._wrap)
        return self  # it has ended quietly, and so would a fork have

    def close(self) -> None:
        """Ends the stream on all ranks, and gives back its memory. Frames that it still holds are dropped."""
        with self._transport.lock:
            self._why_ended = self._why_ended or "it has been closed"
        self._stream.close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        """Holds the VAE for a call. If the stream ends quietly, so does the block, with no error."""
        try:
            with reporting_memory(), self._transport.lock:
                yield
        except StreamClosedError:
            if not self._stream.has_ended_quietly:
                raise
        finally:
            if self._why_ended is not None:
                self._stream.close()  # outside the lock, where it can tell the other ranks

    @contextmanager
    def _ending_on_error(self, unless_refused: bool = False) -> Iterator[None]:
        """Ends the stream if the block fails, since frames may be lost. An interrupt never counts as a refusal."""
        self._check_open()
        try:
            yield
        except BaseException as error:
            is_refusal = isinstance(error, Exception) and self._stream.record.why_ended is None
            if not (unless_refused and is_refusal):
                self._why_ended = f"a call has failed ({str(error) or type(error).__name__})"
            raise

    def _check_open(self) -> None:
        record = self._stream.record
        if self._stream.has_ended_quietly:
            raise StreamClosedError
        # If another rank has closed it, the call goes on until it finds that it would miss frames.
        if why := self._why_ended or (None if record.was_closed else record.why_ended):
            self._transport.check_peers()
            raise InputError(f"this stream has ended, because {why}")

    def _result(self, output: Tensor | None) -> Result:
        return cast(Result, None if output is None else self._wrap(output))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.fork()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then Python may have emptied the modules, this one too
            self._stream.close()
