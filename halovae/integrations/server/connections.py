"""Drops the connections that hold a descriptor and get nowhere. uvicorn has a limit only for idle ones."""

import asyncio
import time
from collections.abc import Collection
from typing import Any, NamedTuple

_MOST_WITHOUT_A_REQUEST = 256  # well below the usual limit of 1024 descriptors


class _State(NamedTuple):
    request: object  # the latest that has begun, if any
    is_in_a_request: bool
    unsent_bytes: int


class ConnectionWatch:
    """A connection has `seconds` to send a request's headers, and as long to take some more of an answer."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: dict[Any, tuple[_State, float]] = {}  # by uvicorn's protocol object

    def drop_stalled(self, connections: Collection[Any]) -> None:
        now = time.monotonic()
        self._since = {connection: self._state_since(connection, now) for connection in connections}
        without_a_request: list[tuple[float, asyncio.Transport]] = []
        for connection, (state, since) in self._since.items():
            waits_for_the_client = state.unsent_bytes > 0 or not state.is_in_a_request
            if waits_for_the_client and now - since > self._seconds:
                connection.transport.abort()
            elif waits_for_the_client and state.unsent_bytes == 0:
                without_a_request.append((since, connection.transport))
        without_a_request.sort(key=lambda entry: entry[0], reverse=True)
        for _, transport in without_a_request[_MOST_WITHOUT_A_REQUEST:]:
            transport.abort()

    def _state_since(self, connection: Any, now: float) -> tuple[_State, float]:
        cycle = connection.cycle
        state = _State(
            cycle, cycle is not None and not cycle.response_complete, connection.transport.get_write_buffer_size()
        )
        before, since = self._since.get(connection, (None, now))
        return state, since if state == before else now
