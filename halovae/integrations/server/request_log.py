"""Gives each request an id, and logs a line for it when it ends.

A URL or a header may hold a token, or text that would pass for another line. So nothing that a client has written is
logged, except for an id of plain characters.
"""

import logging
import math
import re
import secrets
import time
import uuid
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPMethod

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halovae.integrations.server.limits import Extent

log = logging.getLogger("halovae.requests")

ID_HEADER = "X-Request-ID"
ID_PATTERN = "[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
_RECORD_KEY = "halovae.record"
_UNKNOWN = "-"


@dataclass
class Record:
    """What is known of a request so far."""

    id: str
    method: str
    route: str
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    extent: Extent | None = None
    batch: int = 0  # the requests in the call that has served it
    received: int = 0  # bytes of its body
    sent: int = 0  # and of its answer's
    status: str = "incomplete"  # until the answer has been sent to its end
    seconds: float = 0.0

    def __str__(self) -> str:
        began = self.began.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return (
            f"time={began} id={self.id} method={self.method} route={self.route} size={self.extent or _UNKNOWN} "
            f"batch={self.batch or _UNKNOWN} received={self.received} sent={self.sent} status={self.status} "
            f"seconds={self.seconds:.3f}"
        )


def record_of(scope: Scope) -> Record:
    record: Record = scope[_RECORD_KEY]
    return record


class RecordRequests:
    """Goes around the whole app, so that it sees every answer. `on_end` takes the record of each request."""

    def __init__(
        self, app: ASGIApp, routes: Collection[str], token: str | None, on_end: Callable[[Record], None]
    ) -> None:
        self._app, self._routes, self._token, self._on_end = app, routes, token, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else _UNKNOWN
        route = scope["path"] if scope["path"] in self._routes else _UNKNOWN
        record = scope[_RECORD_KEY] = Record(self._id_for(Headers(scope=scope).get(ID_HEADER, "")), method, route)
        started, status = time.perf_counter(), 0
        length = math.inf  # a client that knows it may hang up as soon as it has that much

        async def counting() -> Message:
            message = await receive()
            record.received += len(message.get("body", b""))
            return message

        async def noting(message: Message) -> None:
            nonlocal status, length
            if message["type"] == "http.response.start":
                status, length = int(message["status"]), float(dict(message["headers"]).get(b"content-length", length))
                await send({**message, "headers": [*message["headers"], (b"x-request-id", record.id.encode())]})
                return
            await send(message)
            record.sent += len(message["body"])
            if record.sent == length or not message.get("more_body"):
                record.status = str(status)

        try:
            await self._app(scope, counting, noting)
        finally:
            record.seconds = time.perf_counter() - started
            log.info("%s", record)
            self._on_end(record)

    def _id_for(self, given: str) -> str:
        """Returns the id that a proxy or the client has given, if it is fit for the log, and otherwise a new one."""
        is_fit = re.fullmatch(ID_PATTERN, given) and not (self._token and _contains(given, self._token))
        return given if is_fit else uuid.uuid4().hex


def _contains(text: str, secret: str) -> bool:
    """Is `secret in text`, in a time that does not tell how much of the secret has matched."""
    return any(secrets.compare_digest(text[start : start + len(secret)], secret) for start in range(len(text)))
