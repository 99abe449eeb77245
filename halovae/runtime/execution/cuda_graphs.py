"""Runs a whole chunk, exchanges included, as one CUDA graph."""

import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.backends.base import Backend
from halovae.runtime.execution.binding import RunArguments
from halovae.runtime.execution.memory import StreamState
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.ranks.link import Link

# Runs a schedule, but only its messages if it is given a failure. It returns that failure, or a new one.
RunSchedule: TypeAlias = Callable[[RunArguments, Exception | None], Exception | None]

_BANKS_KEPT = 8


class _Bank(NamedTuple):
    """A graph replays its kernels on the addresses that it captured, so it serves one plan and one bank."""

    plan: RankPlan
    address: int


class _Kind(NamedTuple):
    """Chunks of one kind run the same kernels with the same arguments."""

    bank: _Bank
    program_index: int
    is_odd: bool  # two banks may take turns
    timestep: float


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    arguments: RunArguments  # with an input and a result of the graph's own
    rounds: int  # what one replay adds to the link's counters
    bytes_sent: int
    kept_alive: list[Tensor]


class ChunkGraphs:
    """The first chunk of each kind runs as it always does, and is then captured. Later ones are replayed."""

    def __init__(self, backend: Backend, link: Link) -> None:
        self._backend, self._link = backend, link
        self.pool: Any = None  # chunks run in turn, so all graphs share their scratch
        self._banks: deque[_Bank] = deque(maxlen=_BANKS_KEPT)  # the one that was used last is the last
        self._graphs: dict[_Kind, _Graph] = {}
        if link.own_ranks is not None:  # NCCL's abort does not return while a graph holds one of its exchanges
            link.own_ranks.watcher.before_abort.append(self._graphs.clear)

    def count(self, state: StreamState) -> int:
        """Returns how many graphs serve a stream. NCCL wants all ranks to replay a chunk, or none, so they compare."""
        bank = _bank_of(state)
        return sum(kind.bank == bank for kind in list(self._graphs))

    def clear(self) -> None:
        self._graphs.clear()
        self._banks.clear()

    def run(
        self,
        state: StreamState,
        program_index: int,
        arguments: RunArguments,
        run_schedule: RunSchedule,
        failure: Exception | None,
    ) -> Exception | None:
        kind = _Kind(_bank_of(state), program_index, state.chunk_index % 2 == 1, arguments.numbers.timestep)
        self._make_room_for(kind)
        if graph := self._graphs.get(kind):
            return self._replay(graph, arguments, failure)
        if failure is not None:
            return run_schedule(arguments, failure)
        try:
            source, result = arguments.source.clone(), torch.empty_like(arguments.result)
            own = replace(arguments, source=source, result=result, not_finite=torch.zeros_like(arguments.not_finite))
        except Exception as error:
            return run_schedule(arguments, error)

        # Capturing computes nothing, so this run makes the result. It also lets cuDNN time its algorithms, and NCCL
        # connect its ranks, which neither may do during a capture.
        failure = run_schedule(own, None)
        if failure is not None:
            return failure
        _copy_out(own, arguments)
        try:
            self._graphs[kind] = self._capture(own, run_schedule)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the unfinished graph
            return error
        return None

    def _make_room_for(self, new: _Kind) -> None:
        """Drops the graphs of the oldest bank, and those of another timestep. The plan has room for one timestep's."""
        if new.bank in self._banks:
            self._banks.remove(new.bank)
        self._banks.append(new.bank)
        for kind in list(self._graphs):  # a copy, since the watcher of the ranks may clear them
            if kind.bank not in self._banks or (kind.bank == new.bank and kind.timestep != new.timestep):
                self._graphs.pop(kind, None)

    def _capture(self, arguments: RunArguments, run_schedule: RunSchedule) -> _Graph:
        link, graph = self._link, torch.cuda.CUDAGraph()
        if not self._graphs:  # a pool ends with its last graph, and torch refuses its handle after that
            self.pool = torch.cuda.graph_pool_handle()
        # During a capture, torch cannot give back idle blocks to make room. Doing it now waits for the GPU.
        link.arrived(link.start_to_host("the capture of a chunk", arguments.not_finite))
        torch.cuda.empty_cache()
        rounds_before, bytes_before = link.rounds, link.bytes_sent
        graph.capture_begin(self.pool, capture_error_mode="thread_local")  # NCCL's watchdog is another thread
        try:
            failure = run_schedule(arguments, None)
        finally:
            rounds, bytes_sent = link.rounds - rounds_before, link.bytes_sent - bytes_before
            link.rounds, link.bytes_sent = rounds_before, bytes_before
            graph.capture_end()
        if failure is not None:
            raise failure
        without_bank = replace(arguments, bank=None)  # which must be freed with its stream
        return _Graph(graph, without_bank, rounds, bytes_sent, self._backend.cached_tensors())

    def _replay(self, graph: _Graph, arguments: RunArguments, failure: Exception | None) -> Exception | None:
        """A rank that has failed replays the graph too, on its old input, since the other ranks need its messages."""
        if failure is None:
            graph.arguments.source.copy_(arguments.source)
        graph.arguments.not_finite.zero_()
        graph.graph.replay()
        self._link.rounds += graph.rounds
        self._link.bytes_sent += graph.bytes_sent
        _copy_out(graph.arguments, arguments)
        return failure


def _bank_of(state: StreamState) -> _Bank:
    return _Bank(state.plan, state.bank.block.data_ptr())


def _copy_out(own: RunArguments, arguments: RunArguments) -> None:
    arguments.result.copy_(own.result)
    arguments.not_finite.bitwise_or_(own.not_finite)
