"""Serves rank 0's calls on another rank."""

import logging
from typing import Any

import msgspec

from halovae.errors import NonFiniteError, RankError
from halovae.runtime.requests.feeding import stand_in
from halovae.runtime.requests.handler import RequestHandler
from halovae.runtime.requests.orders import EndStream, Order, Release, RunChunk, RunWhole
from halovae.runtime.requests.streams import Stream
from halovae.runtime.requests.timeline import Chunk

log = logging.getLogger("halovae")


class Follower:
    def __init__(self, handler: RequestHandler) -> None:
        self._handler, self._executor, self._link = handler, handler.executor, handler.executor.link
        self._streams: dict[str, Stream] = {}  # that rank 0 has open, by name

    def run(self) -> None:
        """Returns when rank 0 closes. A request that fails raises on rank 0 alone, unless a rank is lost."""
        with self._link.following():
            while self._link.wait_for_rank_0():
                with self._link.turn():
                    self._take_turn(self._link.next_order())
                    self._close_ended_streams()

    def _take_turn(self, order: Any) -> None:
        try:
            if order is not None:
                self._obey(msgspec.convert(order, Order))
        except Exception as error:
            if self._link.is_broken:
                raise
            has_begun_elsewhere = isinstance(error, RankError | NonFiniteError)
            log.log(logging.DEBUG if has_begun_elsewhere else logging.ERROR, "a request has failed: %s", error)

    def _obey(self, order: Order) -> None:
        match order:
            case RunWhole():
                clips = stand_in(order.shape, self._executor.dtypes[order.part])
                self._handler.follow_whole(order.part, order.output, clips, order.timestep)
            case RunChunk():
                self._run_chunk(order)
            case EndStream() if order.stream in self._streams:
                self._streams[order.stream].record.end("it is complete")
            case Release():
                self._executor.release(order.keep_weights)

    def _run_chunk(self, order: RunChunk) -> None:
        if order.stream is None:
            stream = self._handler.new_stream(order.part, order.output, order.timestep)
            self._link.log.start(stream.record)
            self._streams[stream.record.name] = stream
        else:
            stream = self._streams[order.stream]
        programs = {program.name: program for program in self._handler.bundle.part(order.part).all_programs}
        program = None if order.program is None else programs[order.program]
        stream.follow(Chunk(stand_in(order.shape, stream.task.dtype), order.next_is_ready, program, order.flush))

    def _close_ended_streams(self) -> None:
        for name, stream in list(self._streams.items()):
            if stream.record.why_ended is not None:
                self._streams.pop(name).close()
