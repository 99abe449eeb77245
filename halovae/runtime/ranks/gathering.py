"""Brings a chunk's result together. Each rank's verdict on its own piece travels too, so that all raise or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from halovae.errors import MemoryLimitError, NonFiniteError, RankError
from halovae.runtime.ranks.link import InFlight, Link

Gather: TypeAlias = Literal["all", "rank0", "none"]

_TITLE = "the gathering of a chunk"


class _Verdict(IntEnum):
    """From the best to the worst."""

    GOOD = 0
    NOT_FINITE = 1  # the backends write this value
    OUT_OF_MEMORY = 2
    FAILED = 3


@dataclass
class ResultPieces:
    """How a chunk's result is split into one piece for each rank, and who puts the pieces together."""

    own: Tensor  # dense; this rank's piece is computed into it
    shapes: Sequence[Sequence[int]]  # of every rank's piece
    receivers: Sequence[int]  # the ranks that get every piece
    assemble: Callable[[list[Tensor]], Tensor]  # makes a receiver's result of them
    keeps_own: bool = False  # a rank that is no receiver has its own piece as its result, and otherwise none


class Gathering:
    """Make it before the chunk is computed, since it takes memory. Afterwards call `start`, `finish` and `result`."""

    def __init__(self, link: Link, pieces: ResultPieces) -> None:
        self.link, self.pieces = link, pieces
        self.failure: Exception | None = None
        self._verdicts = torch.zeros(link.size, dtype=torch.int32, device=pieces.own.device)
        self._received: list[Tensor] = []
        if link.rank in pieces.receivers:
            self._received = [
                pieces.own if rank == link.rank else pieces.own.new_empty(shape)
                for rank, shape in enumerate(pieces.shapes)
            ]
        self._in_flight: InFlight | None = None

    @property
    def not_finite(self) -> Tensor:
        """One element, which the backend sets to 1 if this rank's piece holds NaN or infinity."""
        return self._verdict_of(self.link.rank)

    def record_failure(self, failure: Exception) -> None:
        self.failure = failure
        verdict = _Verdict.OUT_OF_MEMORY if isinstance(failure, MemoryLimitError) else _Verdict.FAILED
        self._verdicts[self.link.rank] = int(verdict)

    def start(self) -> None:
        link, own = self.link, self.pieces.own
        if not link.peers:
            return
        sends = [(peer, self._verdict_of(link.rank)) for peer in link.peers]
        receives = [(peer, self._verdict_of(peer)) for peer in link.peers]
        for peer in link.peers:  # a rank with no lines has an empty piece, and no message is empty
            if peer in self.pieces.receivers and own.numel():
                sends.append((peer, own))
            if self._received and self._received[peer].numel():
                receives.append((peer, self._received[peer]))
        self._in_flight = link.start(_TITLE, sends, receives)

    def finish(self) -> None:
        """Waits for the pieces, and raises if any rank's is bad."""
        if self._in_flight is not None:
            self.link.wait(self._in_flight)
        verdicts = self.link.to_host(_TITLE, self._verdicts).tolist()
        if self.failure is not None:
            raise self.link.with_rank(self.failure)
        worst = max(verdicts)
        rank = verdicts.index(worst)
        if worst == _Verdict.NOT_FINITE:
            where = f" on rank {rank}" if self.link.peers else ""
            may_overflow = self.pieces.own.dtype == torch.float16
            advice = (
                "float16 has overflowed; export with --dtype bfloat16" if may_overflow else "check the input's scale"
            )
            raise NonFiniteError(f"the result holds NaN or infinity{where}: {advice}")
        if worst == _Verdict.OUT_OF_MEMORY:
            raise RankError(f"rank {rank} ran out of memory in a chunk")
        if worst == _Verdict.FAILED:
            raise RankError(f"rank {rank} failed in a chunk")

    def result(self) -> Tensor | None:
        if self._received:
            return self.pieces.assemble(self._received)
        return self.pieces.own if self.pieces.keeps_own else None

    def _verdict_of(self, rank: int) -> Tensor:
        return self._verdicts[rank : rank + 1]
