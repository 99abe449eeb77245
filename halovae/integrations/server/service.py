"""Takes a request from its body to its answer. The VAE has a thread of its own, and serves requests in turn."""

import asyncio
import traceback
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Send
from torch import Tensor

from halovae._util.units import format_bytes
from halovae.errors import InputError
from halovae.integrations.server.calls import Call
from halovae.integrations.server.limits import Limits
from halovae.integrations.server.refusals import error_response, log_failure, unavailable
from halovae.integrations.server.spool import Spool
from halovae.runtime.vae import VAE

Result = TypeVar("Result")

_BYTES_PER_SEND = 1024**2
_BODY_STEP = 16 * 1024  # bytes that must come within each client timeout, so that a body cannot trickle for ever


class _Job:
    """A call's turn on the VAE's thread."""

    def __init__(self, call: Call, x: Tensor) -> None:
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


class _Helper:
    """A request's own thread, which waits for its result, and codes its pictures and video."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "halovae-request")

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.wrap_future(self._thread.submit(function, *arguments))

    def close(self) -> None:
        self._thread.shutdown(wait=False)


class Service:
    def __init__(self, vae: VAE, limits: Limits) -> None:
        self.vae, self.limits = vae, limits
        self.is_ready = False
        self.requests = 0  # that have been let in, and have not ended
        self._vae_thread = ThreadPoolExecutor(1, "halovae-vae")

    def start_warmup(self, sizes: list[tuple[int, int]]) -> Future[None]:
        def warm_up() -> None:
            self.vae.warmup(*sizes)
            self.is_ready = True

        return self._vae_thread.submit(warm_up)

    def close(self) -> None:
        self._vae_thread.shutdown(cancel_futures=True)

    def check_ready(self) -> None:
        if not self.is_ready:
            raise unavailable("the server is warming up")

    async def serve(self, call: Call, request: Request, send: Send) -> None:
        """Sends the answer or an error, unless the client goes first."""
        try:
            self._check_length(call, request)
            with self._place_in_the_queue(), closing(_Helper()) as helper:
                job = _Job(call, await helper.run(call.read, await self._body(call, request)))
                with closing(job):
                    self._vae_thread.submit(job.run)
                    await _until_hang_up(self._answer(call, job, helper, request, send), request.receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error)(request.scope, request.receive, send)

    def _check_length(self, call: Call, request: Request) -> None:
        stated = request.headers.get("Content-Length")
        self.limits.check_body(max(int(stated or 0), call.body_bytes or 0))
        if stated is not None:
            _check_matches_the_shape(int(stated), call)

    @contextmanager
    def _place_in_the_queue(self) -> Iterator[None]:
        self.check_ready()
        if self.requests >= self.limits.max_queue:
            raise unavailable(f"the server has {self.requests} requests already, which is its limit; try again")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def _body(self, call: Call, request: Request) -> bytearray:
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

    async def _answer(self, call: Call, job: _Job, helper: _Helper, request: Request, send: Send) -> None:
        answer = await helper.run(call.answer, iter(job.spool))
        headers = [(name.lower().encode(), value.encode()) for name, value in answer.headers.items()]
        await send({"type": "http.response.start", "status": HTTPStatus.OK.value, "headers": headers})
        # From here on, all that can tell the client of an error is an answer that stops short.
        try:
            while (part := await helper.run(next, answer.body, None)) is not None:
                for start in range(0, len(part), _BYTES_PER_SEND):
                    if await request.is_disconnected():  # `send` would not say so
                        return
                    await send(_body_message(bytes(part[start : start + _BYTES_PER_SEND]), more=True))
            await send(_body_message(b"", more=False))
        except Exception as error:
            log_failure(error)


def _body_message(data: bytes, more: bool) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


def _check_matches_the_shape(nbytes: int, call: Call) -> None:
    if call.body_bytes not in (None, nbytes):
        raise InputError(f"the shape and the dtype make {call.body_bytes} bytes, and the body has {nbytes}")


async def _until_hang_up(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Once the body has been read, all that can still be received is the end of the connection."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        listening.cancel()
