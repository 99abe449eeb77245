"""Takes a request from its body to its answer."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from halovae._util.arguments import FrameSize
from halovae._util.quantities import format_bytes
from halovae.errors import InputError
from halovae.integrations.server.bundles import Bundles
from halovae.integrations.server.calls import RemoteCall
from halovae.integrations.server.limits import ServerLimits, error_response, log_failure, unavailable
from halovae.integrations.server.request_log import record_of
from halovae.integrations.server.scheduler import Job, Scheduler

_BYTES_PER_SEND = 1024**2
_BODY_STEP = 16 * 1024  # bytes that must come within each client timeout, so that a body cannot trickle for ever
_InThread = Callable[..., Awaitable[Any]]  # calls a function with some arguments on another thread


class Service:
    """Takes requests for some bundles, once it has warmed each up at its frame sizes."""

    def __init__(self, bundles: Bundles, limits: ServerLimits, warmup: Mapping[str, Sequence[FrameSize]]) -> None:
        self.bundles, self.limits = bundles, limits
        self.requests = 0  # that have been let in, and have not ended
        self.scheduler = Scheduler(bundles, limits, warmup)
        self.warmup = self.scheduler.warmup

    @property
    def is_ready(self) -> bool:
        return self.warmup.done() and self.warmup.exception() is None

    def close(self) -> None:
        self.scheduler.close()

    def check_ready(self) -> None:
        if not self.is_ready:
            raise unavailable("the server is warming up")

    async def serve(self, bundle: str, call: RemoteCall, request: Request, send: Send) -> None:
        """Sends the answer or an error, unless the client goes first."""
        record, job = record_of(request.scope), Job(bundle, call)
        try:
            stated = request.headers.get("Content-Length")
            self.limits.check_body(max(int(stated or 0), call.body_bytes or 0))
            if stated is not None:
                _check_matches_the_shape(int(stated), call)
            with self._place_in_the_queue() as in_thread:
                await _until_read(job, in_thread(job.read, await self._body(call, request)), request.receive)
                self.scheduler.submit(job)
                await _until_hang_up(_send_answer(job, in_thread, request, send), request.receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, record.id)(request.scope, request.receive, send)
        finally:
            self.scheduler.cancel(job)
            record.extent, record.batch = call.extent, job.batch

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


async def _until_read(job: Job, reading: Awaitable[None], receive: Receive) -> None:
    """A client that hangs up keeps its place until its reading has stopped. Or it could start any number at once."""
    try:
        await _until_hang_up(asyncio.shield(reading), receive)
    except ClientDisconnect:
        job.spool.close()
        await asyncio.gather(reading, return_exceptions=True)
        raise


async def _send_answer(job: Job, in_thread: _InThread, request: Request, send: Send) -> None:
    answer = await in_thread(job.call.answer, iter(job.spool))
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
        log_failure(error, record_of(request.scope).id)


def _check_matches_the_shape(nbytes: int, call: RemoteCall) -> None:
    if call.body_bytes not in (None, nbytes):
        raise InputError(f"the shape and the dtype make {call.body_bytes} bytes, and the body has {nbytes}")


async def _until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """Awaits `work`, or raises if the client hangs up, which is all that can be received after the body."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        working.result()
    finally:
        working.cancel()
        listening.cancel()
