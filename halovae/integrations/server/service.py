"""Takes a request from its body to its answer. The VAE has a thread of its own, and serves requests in turn."""

import asyncio
import os
import queue
import tempfile
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import IO, Any, NamedTuple

import torch
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send
from torch import Tensor

from halovae._util.quantities import format_bytes
from halovae.errors import InputError
from halovae.integrations.server.calls import RemoteCall, bytes_of
from halovae.integrations.server.limits import ServerLimits, error_response, log_failure, unavailable
from halovae.runtime.vae import VAE

_BYTES_IN_MEMORY = 128 * 1024**2
_BYTES_PER_SEND = 1024**2
_BODY_STEP = 16 * 1024  # bytes that must come within each client timeout, so that a body cannot trickle for ever
_InThread = Callable[..., Awaitable[Any]]  # calls a function with some arguments on another thread


class AbandonedError(Exception):
    """Nobody wants the result any more."""


class _OnDisk(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype


class Spool:
    """Holds the pieces of a result until its client takes them, so that the VAE never waits for a client.

    One thread puts, and another iterates. If the second falls far behind, pieces wait in a nameless file.
    """

    def __init__(self) -> None:
        self._entries: queue.SimpleQueue[Tensor | _OnDisk | Exception | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards the three below
        self._bytes_in_memory = 0
        self._file: IO[bytes] | None = None
        self._is_closed = False

    def check_wanted(self) -> None:
        if self._is_closed:
            raise AbandonedError

    def put(self, piece: Tensor) -> None:
        with self._lock:
            self.check_wanted()
            if self._bytes_in_memory < _BYTES_IN_MEMORY:
                self._bytes_in_memory += piece.nbytes
                self._entries.put(piece)
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="halovae-")  # noqa: SIM115, as it outlives this call
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(bytes_of(piece))
            self._entries.put(_OnDisk(offset, piece.shape, piece.dtype))

    def end(self, error: Exception | None = None) -> None:
        """Ends the result. The reader gets any error after the pieces that came before it."""
        if not self._is_closed:
            self._entries.put(error)

    def __iter__(self) -> Iterator[Tensor]:
        while (entry := self._entries.get()) is not None:
            if isinstance(entry, Exception):
                raise entry
            yield self._taken(entry)

    def _taken(self, entry: Tensor | _OnDisk) -> Tensor:
        with self._lock:
            self.check_wanted()
            if isinstance(entry, Tensor):
                self._bytes_in_memory -= entry.nbytes
                return entry
            assert self._file is not None
            piece = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            self._file.seek(entry.offset)
            self._file.readinto(bytes_of(piece))  # type: ignore[attr-defined]
            return piece

    def close(self) -> None:
        """Drops the pieces, and makes both threads raise AbandonedError."""
        with self._lock:
            self._is_closed = True
            if self._file is not None:
                self._file.close()
        with suppress(queue.Empty):
            while True:
                self._entries.get_nowait()
        self._entries.put(AbandonedError())


class _Job:
    """A call's turn on the VAE's thread."""

    def __init__(self, call: RemoteCall, x: Tensor) -> None:
        self.spool = Spool()
        self._call = call
        self._input: Tensor | None = x

    def run(self) -> None:
        try:
            self._compute()
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # their tensors would live for as long as the error does
            self.spool.end(error)
        else:
            self.spool.end()

    def _compute(self) -> None:
        x, self._input = self._input, None
        if x is not None:
            with closing(self._call.compute(x, self.spool.check_wanted)) as pieces:
                for piece in pieces:
                    self.spool.put(piece)

    def close(self) -> None:
        """Cancels it, unless it has ended. One that still waits for its turn gives up its input at once."""
        self._input = None
        self.spool.close()


class Service:
    """Takes requests for one VAE, once it has warmed that up at these frame sizes."""

    def __init__(self, vae: VAE, limits: ServerLimits, warmup_sizes: list[tuple[int, int]]) -> None:
        self.vae, self.limits = vae, limits
        self.requests = 0  # that have been let in, and have not ended
        self._vae_thread = ThreadPoolExecutor(1, "halovae-vae")
        self.warmup = self._vae_thread.submit(vae.warmup, *warmup_sizes)

    @property
    def is_ready(self) -> bool:
        return self.warmup.done() and self.warmup.exception() is None

    def close(self) -> None:
        self._vae_thread.shutdown(cancel_futures=True)

    def check_ready(self) -> None:
        if not self.is_ready:
            raise unavailable("the server is warming up")

    async def serve(self, call: RemoteCall, request: Request, send: Send) -> None:
        """Sends the answer or an error, unless the client goes first."""
        try:
            stated = request.headers.get("Content-Length")
            self.limits.check_body(max(int(stated or 0), call.body_bytes or 0))
            if stated is not None:
                _check_matches_the_shape(int(stated), call)
            with self._place_in_the_queue() as in_thread:
                job = _Job(call, await in_thread(call.read, await self._body(call, request)))
                with closing(job):
                    self._vae_thread.submit(job.run)
                    await _until_hang_up(_send_answer(call, job.spool, in_thread, request, send), request.receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(request.scope, request.receive, send)

    @contextmanager
    def _place_in_the_queue(self) -> Iterator[_InThread]:
        """Lets a request in, and gives it a thread, which waits for its result and codes its pictures and video."""
        self.check_ready()
        if self.requests >= self.limits.max_queue:
            raise unavailable(f"the server has {self.requests} requests already, which is its limit; try again")
        self.requests += 1
        thread = ThreadPoolExecutor(1, "halovae-request")
        try:
            yield partial(asyncio.get_running_loop().run_in_executor, thread)
        finally:
            thread.shutdown(wait=False)
            self.requests -= 1

    async def _body(self, call: RemoteCall, request: Request) -> bytearray:
        body, seconds, loop = bytearray(), self.limits.client_timeout, asyncio.get_running_loop()
        try:
            async with asyncio.timeout(seconds) as limit:
                async for part in request.stream():
                    has_passed_a_mark = (len(body) + len(part)) // _BODY_STEP > len(body) // _BODY_STEP
                    body += part
                    self.limits.check_body(len(body))  # a body in chunks states no length
                    if has_passed_a_mark:
                        limit.reschedule(loop.time() + seconds)
        except TimeoutError:
            message = f"less than {format_bytes(_BODY_STEP)} of the body came in {seconds:g} s"
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message, {"Connection": "close"}) from None
        _check_matches_the_shape(len(body), call)
        return body


async def _send_answer(call: RemoteCall, spool: Spool, in_thread: _InThread, request: Request, send: Send) -> None:
    answer = await in_thread(call.answer, iter(spool))
    headers = [(name.lower().encode(), value.encode()) for name, value in answer.headers.items()]
    await send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": headers})
    # From here on, all that can tell the client of an error is an answer that stops short.
    try:
        while (part := await in_thread(next, answer.body, None)) is not None:
            for start in range(0, len(part), _BYTES_PER_SEND):
                if await request.is_disconnected():  # `send` would not say so
                    return
                data = bytes(part[start : start + _BYTES_PER_SEND])
                await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"", "more_body": False})
    except Exception as error:
        log_failure(error)


def _check_matches_the_shape(nbytes: int, call: RemoteCall) -> None:
    if call.body_bytes not in (None, nbytes):
        raise InputError(f"the shape and the dtype make {call.body_bytes} bytes, and the body has {nbytes}")


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `work` unless the client hangs up, which is all that can be received once the body has been read."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        listening.cancel()
