"""Bringing a chunk's result together. Each rank's verdict on its own part travels with it, so all raise or none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halovae.errors import MemoryLimitError, NonFiniteError, RankError
from halovae.runtime.ranks.link import InFlight, Link

_GOOD, _NOT_FINITE, _OUT_OF_MEMORY, _FAILED = range(4)
_TITLE = "the gathering of a chunk"


@dataclass
class Parcel:
    """Where one rank puts its part of a chunk's result, and what becomes of it."""

    own: Tensor  # dense
    shapes: Sequence[Sequence[int]]  # of every rank's `own`
    receivers: Sequence[int]
    assemble: Callable[[list[Tensor]], Tensor]  # for a receiver, from every rank's part
    otherwise: Tensor | None = None  # the result of a rank that receives nothing


class Delivery:
    """Made before the chunk is computed, since it takes memory; then sealed, started, checked and opened."""

    def __init__(self, link: Link, parcel: Parcel) -> None:
        self.link, self.parcel, own = link, parcel, parcel.own
        self.failure: Exception | None = None
        self.verdicts = torch.zeros(link.size, dtype=torch.int32, device=own.device)
        self.not_finite = self.verdicts[link.rank :][:1]  # for the backend to set to 1, which is _NOT_FINITE
        self.parts: list[Tensor] = []
        if link.rank in parcel.receivers:
            self.parts = [own if rank == link.rank else own.new_empty(s) for rank, s in enumerate(parcel.shapes)]
        self._batch: InFlight | None = None

    def seal(self, failure: Exception | None) -> None:
        self.failure = failure
        if failure is not None:
            self.verdicts[self.link.rank] = _OUT_OF_MEMORY if isinstance(failure, MemoryLimitError) else _FAILED

    def start(self) -> None:
        link, parcel = self.link, self.parcel
        sends = [(peer, self.verdicts[link.rank :][:1]) for peer in link.peers]
        receives = [(peer, self.verdicts[peer:][:1]) for peer in link.peers]
        sends += [(peer, parcel.own) for peer in link.peers if peer in parcel.receivers and parcel.own.numel()]
        receives += [(peer, self.parts[peer]) for peer in link.peers if self.parts and self.parts[peer].numel()]
        self._batch = link.start(_TITLE, sends, receives) if link.peers else None

    def check(self) -> None:
        if self._batch is not None:
            self.link.wait(self._batch)
        verdicts = self.link.to_host(_TITLE, self.verdicts).tolist()
        if self.failure is not None:
            raise self.link.named(self.failure)
        worst = max(verdicts)
        rank = verdicts.index(worst)
        if worst == _NOT_FINITE:
            where = f" on rank {rank}" if self.link.peers else ""
            overflow = self.parcel.own.dtype == torch.float16
            advice = "float16 has overflowed; export with --dtype bfloat16" if overflow else "check the input's scale"
            raise NonFiniteError(f"the result holds NaN or infinity{where}: {advice}")
        if worst != _GOOD:
            raise RankError(f"rank {rank} {'ran out of memory' if worst == _OUT_OF_MEMORY else 'failed'} in a chunk")

    def open(self) -> Tensor | None:
        return self.parcel.assemble(self.parts) if self.parts else self.parcel.otherwise
