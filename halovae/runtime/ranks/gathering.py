"""Brings a chunk's result together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from halovae.runtime.ranks.link import Link
from halovae.runtime.ranks.verdicts import Report, Verdict
from halovae.runtime.ranks.wire import Messages

Gather: TypeAlias = Literal["all", "rank0", "none"]

_TITLE = "the gathering of a chunk"


@dataclass
class ResultPieces:
    """How a chunk's result is split into one piece for each rank, and who puts the pieces together."""

    own: Tensor  # dense; this rank's piece is computed into it
    shapes: Sequence[Sequence[int]]  # of every rank's piece
    receivers: Sequence[int]  # the ranks that get every piece
    assemble: Callable[[list[Tensor]], Tensor]  # makes a receiver's result of them
    keeps_own: bool = False  # a rank that is no receiver makes its result of its own piece, and otherwise has none


class Gathering:
    """Make it before the ranks agree, since it takes memory. It can serve one chunk after another of the same shape."""

    def __init__(self, link: Link, pieces: ResultPieces) -> None:
        self.link, self.pieces = link, pieces
        own = pieces.own
        self.report = Report(own.device)
        receivers = [peer for peer in link.peers if peer in pieces.receivers]
        senders = link.peers if link.rank in pieces.receivers else []

        # A round sends each rank a message of its own, so several receivers take a copy each.
        self._copies = own.new_empty(len(receivers), own.numel()) if len(receivers) > 1 else None
        to_send = own.view(-1)[: len(receivers) * own.numel()] if self._copies is None else self._copies.view(-1)
        self._outgoing = Messages(to_send, [own.numel() if rank in receivers else 0 for rank in range(link.size)])
        lengths = [math.prod(shape) if rank in senders else 0 for rank, shape in enumerate(pieces.shapes)]
        self._incoming = Messages(own.new_empty(sum(lengths)), lengths)

    def gather(self, failure: Exception | None, computed_in: torch.dtype) -> Verdict:
        """Trades the pieces and the reports, once the chunk's work is enqueued. On a GPU, the host does not wait."""
        link, own = self.link, self.pieces.own
        if link.peers and self.pieces.receivers:
            if self._copies is not None:
                self._copies.copy_(own.view(1, own.numel()))
            link.wait(link.start(_TITLE, self._outgoing, self._incoming))
        return Verdict(link, self.report, failure, computed_in)

    def result(self) -> Tensor | None:
        link, pieces = self.link, self.pieces
        if link.rank not in pieces.receivers:
            return pieces.assemble([pieces.own]) if pieces.keeps_own else None
        by_rank = list(self._incoming.tensor.split(list(self._incoming.lengths)))
        for peer in link.peers:
            by_rank[peer] = by_rank[peer].view(*pieces.shapes[peer])
        by_rank[link.rank] = pieces.own
        return pieces.assemble(by_rank)
