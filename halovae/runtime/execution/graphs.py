"""Runs a whole chunk, exchanges included, as one CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.backends.base import Backend
from halovae.runtime.execution.binding import RunArguments
from halovae.runtime.execution.state import StreamState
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
        self._pool: Any = None  # chunks run in turn, so all graphs share their scratch
        self._by_bank: dict[_Bank, dict[_Kind, _Graph]] = {}

    def count(self, state: StreamState) -> int:
        """Returns how many graphs serve a stream. NCCL wants all ranks to replay a chunk, or none, so they compare."""
        return len(self._by_bank.get(_bank_of(state), {}))

    def clear(self) -> None:
        self._by_bank.clear()
        self._pool = None

    def run(
        self,
        state: StreamState,
        program_index: int,
        arguments: RunArguments,
        run_schedule: RunSchedule,
        failure: Exception | None,
    ) -> Exception | None:
        graphs = self._graphs_of(_bank_of(state))
        key = _Kind(program_index, state.chunk_index % 2 == 1, arguments.numbers.timestep)
        if any(kind.timestep != key.timestep for kind in graphs):
            graphs.clear()  # the plan has room for those of one timestep
        if key in graphs:
            return self._replay(graphs[key], arguments, failure)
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
            graphs[key] = self._capture(own, run_schedule)
        except Exception as error:
            return error
        return None

    def _graphs_of(self, bank: _Bank) -> dict[_Kind, _Graph]:
        graphs = self._by_bank.pop(bank, {})
        self._by_bank[bank] = graphs  # the newest is the last
        if len(self._by_bank) > _BANKS_KEPT:
            del self._by_bank[next(iter(self._by_bank))]
        return graphs

    def _capture(self, arguments: RunArguments, run_schedule: RunSchedule) -> _Graph:
        link, graph = self._link, torch.cuda.CUDAGraph()
        if self._pool is None:
            self._pool = torch.cuda.graph_pool_handle()
        rounds_before, bytes_before = link.rounds, link.bytes_sent
        graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog is another thread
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
