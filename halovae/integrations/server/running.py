"""Runs the server and watches its connections, until a signal drains it or a rank is lost."""

import asyncio
import ipaddress
import logging
import math
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from fractions import Fraction
from types import FrameType
from typing import Any, NamedTuple

import uvicorn

from halovae._util.arguments import FrameSize
from halovae._util.signals import CTRL_C
from halovae.errors import InputError, RankLostError
from halovae.integrations.server.bundles import Bundles
from halovae.integrations.server.limits import ServerLimits
from halovae.integrations.server.routes import make_app
from halovae.integrations.server.service import Service

log = logging.getLogger("halovae")

_UNSENT_BYTES = 128 * 1024
_SECONDS_BETWEEN_LOOKS = 0.1
_MOST_WITHOUT_A_REQUEST = 256  # well below the usual limit of 1024 descriptors


def serve(
    bundles: Bundles,
    host: str,
    port: int,
    limits: ServerLimits,
    token: str | None,
    warmup: Mapping[str, Sequence[FrameSize]],
    fps: Fraction,
) -> None:
    """Serves the bundles, once each has run at the sizes that `warmup` has for its name."""
    with _listen(host, port) as listener, closing(Service(bundles, limits, warmup)) as service:
        address, port = listener.getsockname()[:2]
        log.info("listening on http://%s:%d", f"[{address}]" if ":" in address else address, port)
        if token is None and not ipaddress.ip_address(address).is_loopback:
            log.warning("anyone who can reach this address can use the server; to need a token, give --token-file")
        config = uvicorn.Config(
            make_app(service, token, fps),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it would hold a client's own text
            timeout_graceful_shutdown=math.ceil(limits.drain_timeout),
        )
        server = _Server(config, service)
        server.run([listener])
    if server.failure is not None:
        raise server.failure


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host} at port {port}: {error}; give another --host or --port") from error
    # Connections inherit these. With the second, the system takes an answer only as fast as its client does.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self.failure: BaseException | None = None
        self._service = service
        self._is_warming_up = True

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watch = _drop_stalled(self.server_state.connections, self._service.limits.client_timeout)
        watching = asyncio.create_task(watch)  # `on_tick` is not called while it drains
        try:
            await super().serve(sockets)
        finally:
            watching.cancel()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drains. Unlike uvicorn's own, it does not raise the signal again afterwards. A second Ctrl-C ends at once."""
        self.force_exit = self.should_exit and sig == CTRL_C
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        """Is called ten times a second, and returns whether to stop."""
        if self._is_warming_up and self._service.warmup.done():
            self.failure, self._is_warming_up = self._service.warmup.exception(), False
            if self.failure is None:
                log.info("ready")
        try:
            for vae in self._service.bundles.vaes.values():
                vae.check_ranks()
        except RankLostError as error:
            self.failure = error
        return self.failure is not None or await super().on_tick(counter)


class _Activity(NamedTuple):
    request: object  # the latest that has begun, if any
    is_in_a_request: bool
    unsent_bytes: int


async def _drop_stalled(connections: Collection[Any], seconds: float) -> None:
    """Keeps dropping the connections that hold a descriptor and get nowhere. uvicorn has a limit only for idle ones.

    A connection has `seconds` to send a request's headers, and as long to take some more of an answer.
    """
    first_seen: dict[tuple[Any, _Activity], float] = {}  # by uvicorn's protocol object, and what it is doing
    while True:
        await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        now = time.monotonic()
        current = [(connection, _activity_of(connection)) for connection in connections]
        first_seen = {key: first_seen.get(key, now) for key in current}
        without_a_request: list[tuple[float, asyncio.Transport]] = []
        for (connection, activity), since in first_seen.items():
            waits_for_the_client = activity.unsent_bytes > 0 or not activity.is_in_a_request
            if waits_for_the_client and now - since > seconds:
                connection.transport.abort()
            elif waits_for_the_client and activity.unsent_bytes == 0:
                without_a_request.append((since, connection.transport))
        without_a_request.sort(key=lambda entry: entry[0], reverse=True)
        for _, transport in without_a_request[_MOST_WITHOUT_A_REQUEST:]:
            transport.abort()


def _activity_of(connection: Any) -> _Activity:
    is_in_a_request = connection.cycle is not None and not connection.cycle.response_complete
    return _Activity(connection.cycle, is_in_a_request, connection.transport.get_write_buffer_size())
