"""Runs a whole chunk, exchanges included, as one CUDA graph."""

import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from halovae.bundle.manifest import Program
from halovae.runtime.backends.base import Backend
from halovae.runtime.execution.binding import Numbers, RunArguments
from halovae.runtime.execution.memory import ClipState
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.ranks.protocol import FirstError
from halovae.runtime.ranks.transport import Transport

RunSchedule: TypeAlias = Callable[[RunArguments, FirstError], None]

_CLOSED_BANKS_KEPT = 8


class _Bank(NamedTuple):
    """The plan and the bank that a graph serves, since it replays its kernels on the addresses that it captured."""

    plan: RankPlan
    address: int
    host_storage: weakref.ref[torch.UntypedStorage] | None  # it is unpinned when it ends, so no other can stand in


class _Kind(NamedTuple):
    """Chunks of one kind run the same kernels with the same arguments."""

    bank: _Bank
    program: str
    is_odd: bool  # two banks may take turns
    given_numbers: tuple[tuple[str, float], ...]


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    arguments: RunArguments  # with an input and a result of the graph's own
    rounds: int  # what one replay adds to the transport's counters
    bytes_sent: int
    kept_alive: list[Tensor]


class ChunkGraphs:
    """Runs chunks as CUDA graphs. The first of each kind runs as usual and is captured, and later ones are replayed."""

    def __init__(self, backend: Backend, transport: Transport) -> None:
        self._backend, self._transport = backend, transport
        self.are_paused = False
        self.pool: Any = None  # chunks run in turn, so all graphs share their scratch
        self._banks: dict[_Bank, weakref.ref[ClipState]] = {}  # with their users; the one used last is the last
        self._graphs: dict[_Kind, _Graph] = {}
        if transport.own_ranks is not None:  # NCCL's abort does not return while a graph holds one of its exchanges
            transport.own_ranks.watcher.before_abort.append(self._graphs.clear)

    def checksum(self, states: Iterable[ClipState]) -> int:
        """Returns a checksum of the kinds of chunk that a stream's items have graphs for."""
        kinds = list(self._graphs)
        by_item = [sorted(kind[1:] for kind in kinds if kind.bank == _bank_of(state)) for state in states]
        return zlib.crc32(repr(by_item).encode())

    def keep_in_step(self, checksums: Iterable[int], is_any_rank_traced: bool) -> None:
        """Takes every rank's `checksum`. NCCL wants all ranks to replay a chunk, or none, and a traced one cannot."""
        self.are_paused = is_any_rank_traced
        if len(set(checksums)) > 1:
            self.clear()  # so that all capture the same chunks again

    def clear(self) -> None:
        self._graphs.clear()
        self._banks.clear()

    def run(
        self,
        state: ClipState,
        program: Program,
        arguments: RunArguments,
        run_schedule: RunSchedule,
        errors: FirstError,
    ) -> None:
        """Replays the chunk's graph. If it has none yet, it runs the chunk and captures one."""
        kind = _Kind(_bank_of(state), program.name, state.chunk_index % 2 == 1, tuple(arguments.numbers.given.items()))
        self._make_room_for(kind, state)
        if graph := self._graphs.get(kind):
            self._replay(graph, arguments, errors)
            return
        # Capturing computes nothing, so this run makes the result. It also lets cuDNN time its algorithms, and NCCL
        # connect its ranks, which neither may do during a capture.
        own = errors.attempt(_with_tensors_of_its_own, arguments) or arguments
        run_schedule(own, errors)
        errors.attempt(_copy_out, own, arguments)
        if graph := errors.attempt(self._capture, own, run_schedule):
            self._graphs[kind] = graph
        elif errors.error is not None:
            traceback.clear_frames(errors.error.__traceback__)  # they may hold an unfinished graph

    def _make_room_for(self, new: _Kind, state: ClipState) -> None:
        """Drops the graphs for other numbers, and most of those whose clips have ended.

        The next clip of a plan is likely to get the last one's bank, so that one keeps its graphs.
        """
        self._banks.pop(new.bank, None)
        self._banks[new.bank] = weakref.ref(state)
        closed = [bank for bank, user in self._banks.items() if not getattr(user(), "is_open", False)]
        last_of_each_plan = {bank.plan: bank for bank in closed[-_CLOSED_BANKS_KEPT:]}
        for bank in set(closed) - set(last_of_each_plan.values()):
            del self._banks[bank]
        for kind in list(self._graphs):  # a copy, since the watcher of the ranks may clear them
            if kind.bank not in self._banks or (kind.bank == new.bank and kind.given_numbers != new.given_numbers):
                self._graphs.pop(kind, None)

    def _capture(self, arguments: RunArguments, run_schedule: RunSchedule) -> _Graph:
        transport, graph = self._transport, torch.cuda.CUDAGraph()
        errors = FirstError(transport.device)
        if not self._graphs:  # a pool ends with its last graph, and torch refuses its handle after that
            self.pool = torch.cuda.graph_pool_handle()
        # During a capture, torch cannot give back idle blocks to make room. Doing it now waits for the GPU.
        transport.arrived(transport.start_to_host("the capture of a chunk", arguments.not_finite))
        torch.cuda.empty_cache()
        rounds_before, bytes_before = transport.rounds, transport.bytes_sent
        graph.capture_begin(self.pool, capture_error_mode="thread_local")  # NCCL's watchdog is another thread
        try:
            run_schedule(arguments, errors)
        finally:
            rounds, bytes_sent = transport.rounds - rounds_before, transport.bytes_sent - bytes_before
            transport.rounds, transport.bytes_sent = rounds_before, bytes_before
            graph.capture_end()
        if errors.error is not None:
            raise errors.error
        without_bank = replace(arguments, bank=None)  # which must be freed with its stream
        return _Graph(graph, without_bank, rounds, bytes_sent, self._backend.cached_tensors())

    def _replay(self, graph: _Graph, arguments: RunArguments, errors: FirstError) -> None:
        """Replays a graph. After an error it does so on the old input, since the other ranks need its messages."""
        errors.attempt(graph.arguments.source.copy_, arguments.source)
        graph.arguments.not_finite.zero_()
        graph.graph.replay()
        self._transport.rounds += graph.rounds
        self._transport.bytes_sent += graph.bytes_sent
        _copy_out(graph.arguments, arguments)


def can_be_a_graph(plan: RankPlan, numbers: Numbers) -> bool:
    """Whether a chunk is like others of its program. Those at the two ends of a delay line are not."""
    is_at_an_end = plan.part.delay > 0 and (numbers.step <= plan.part.output_period.first_step or numbers.flush > 0)
    return plan.request.fixed_addresses and not is_at_an_end


def _with_tensors_of_its_own(arguments: RunArguments) -> RunArguments:
    source, result = arguments.source.clone(), torch.empty_like(arguments.result)
    return replace(arguments, source=source, result=result, not_finite=torch.zeros_like(arguments.not_finite))


def _bank_of(state: ClipState) -> _Bank:
    block = state.bank.block
    is_on_the_host = state.plan.arrangement.caches == "host" and len(block) > 0
    return _Bank(state.plan, block.data_ptr(), weakref.ref(block.untyped_storage()) if is_on_the_host else None)


def _copy_out(own: RunArguments, arguments: RunArguments) -> None:
    arguments.result.copy_(own.result)
    arguments.not_finite.bitwise_or_(own.not_finite)
