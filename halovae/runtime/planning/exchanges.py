"""The instructions of one exchange. A band's neighbour is a copy away on this rank, or a message away on another.

Ranks trade only what lies at the ends of their whole share, so they need not agree on how many tiles each uses.
"""

from collections.abc import Callable, Sequence

from halovae.bundle.manifest import Exchange, Halo
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import Buffer, Copy, Fill, Instruction, Lines, Merge, Send, Wait


class ExchangeWriter:
    """Call `offer` as each band produces a tensor, then `start`, then `finish`; `result` holds what bands receive."""

    def __init__(
        self,
        exchange: Exchange,
        title: str,
        geometry: Geometry,
        bands: Sequence[range],
        dim: int,
        allocate: Callable[[str, int], Buffer],
    ) -> None:
        self.exchange, self.geometry, self.bands, self.dim, self.allocate = exchange, geometry, bands, dim, allocate
        self.peers = [rank for rank in range(len(geometry.shares)) if rank != geometry.rank]
        self.message = Send(title)
        self.result: dict[tuple[str, range], Buffer] = {}
        self.started = False
        self._offered: dict[tuple[str, range], Buffer] = {}
        self._outgoing: dict[tuple[str, int], Buffer] = {}
        self._afterwards: list[Instruction] = []
        self._mirrored: list[Instruction] = []
        for halo in exchange.halos:
            self.result |= {(halo.target, band): allocate(halo.target, len(band)) for band in bands}
        for target in exchange.gathers.values():
            self.result |= dict.fromkeys(((target, band) for band in bands), allocate(target, geometry.full))

    @property
    def ready(self) -> bool:
        """Whether all that other ranks need is at hand, so that it can travel while the inner bands are computed."""
        if self.exchange.moments or self.exchange.gathers:
            return False
        ends = (self.bands[0], self.bands[-1])
        return all((halo.source, band) in self._offered for halo in self.exchange.halos for band in ends)

    def offer(self, name: str, band: range, buffer: Buffer) -> list[Instruction]:
        self._offered[name, band] = buffer
        copies = [
            copy for halo in self.exchange.halos if halo.source == name for copy in self._edges(halo, band, buffer)
        ]
        if name in self.exchange.gathers and len(band) == self.geometry.full:
            self.result[self.exchange.gathers[name], band] = buffer
        elif name in self.exchange.gathers:
            lines = self._lines(self.result[self.exchange.gathers[name], band], band)
            copies.append(Copy(lines, Lines(buffer, 0, lines.length)))
        return copies

    def _lines(self, whole: Buffer, lines: range) -> Lines:
        scale = whole.shape[self.dim] // self.geometry.full
        return Lines(whole, lines.start * scale, len(lines) * scale)

    def _slot(self, halo: Halo, band: range, side: int) -> Lines:
        """Where the line before (side -1) or after (side 1) a band goes."""
        return Lines(self.result[halo.target, band], int(side > 0 and halo.before), 1)

    def _line_buffer(self, halo: Halo) -> Buffer:
        like = self.result[halo.target, self.bands[0]]
        shape = list(like.shape)
        shape[self.dim] = 1
        return Buffer(like.spec, tuple(shape))

    def _edges(self, halo: Halo, band: range, buffer: Buffer) -> list[Instruction]:
        length, index = buffer.shape[self.dim], self.bands.index(band)
        if halo.edge == "zeros" and len(band) == self.geometry.full:  # both ends at once
            return [Fill(Lines(self.result[halo.target, band], 0, 1 + halo.before), 0)]
        copies: list[Instruction] = []
        for side, line in ((-1, 0), (1, length - 1)):
            if band.start > 0 if side < 0 else band.stop < self.geometry.full:
                if side > 0 and not halo.before:
                    continue
                if 0 <= index + side < len(self.bands):
                    target = self._slot(halo, self.bands[index + side], -side)
                else:
                    self._outgoing[halo.target, side] = self._line_buffer(halo)
                    target = Lines(self._outgoing[halo.target, side], 0, 1)
                copies.append(Copy(target, Lines(buffer, line, 1)))
            elif side > 0 or halo.before:
                outer = self._slot(halo, band, side)
                if halo.edge == "zeros":
                    copies.append(Fill(outer, 0))
                elif halo.edge == "replicate":
                    copies.append(Copy(outer, Lines(buffer, line, 1)))
                elif length > 1:
                    copies.append(Copy(outer, Lines(buffer, line - side, 1)))
                else:  # the line to reflect is the neighbour's
                    self._mirrored.append(Copy(outer, self._slot(halo, band, -side)))
        return copies

    def start(self) -> list[Instruction]:
        self.started = True
        before = [step for pair in self.exchange.moments.items() for step in self._share_moments(*pair)]
        before += [step for pair in self.exchange.gathers.items() for step in self._share_lines(*pair)]
        for halo in self.exchange.halos:
            for side, band in ((-1, self.bands[0]), (1, self.bands[-1])):
                if (peer := self.geometry.rank + side) in self.peers:
                    if (halo.target, side) in self._outgoing:
                        self.message.sends.append((peer, self._outgoing[halo.target, side]))
                    if side > 0 or halo.before:
                        incoming = self._line_buffer(halo)
                        self.message.receives.append((peer, incoming))
                        self._afterwards.append(Copy(self._slot(halo, band, side), Lines(incoming, 0, 1)))
        return [*before, self.message] if self.peers else before

    def finish(self) -> list[Instruction]:
        return [*([Wait(self.message)] if self.peers else []), *self._afterwards, *self._mirrored]

    def _share_moments(self, source: str, target: str) -> list[Instruction]:
        def merge(parts: list[Buffer], runs: Sequence[range], steps: list[Instruction]) -> Buffer:
            if len(parts) == 1:
                return parts[0]
            merged = self.allocate(target, 0)
            steps.append(Merge(merged, parts, [len(run) for run in runs]))
            return merged

        before: list[Instruction] = []
        own = merge([self._offered[source, band] for band in self.bands], self.bands, before)
        shares = self.geometry.shares
        by_rank = [self.allocate(source, 0) if rank in self.peers else own for rank in range(len(shares))]
        self.message.sends += [(peer, own) for peer in self.peers]
        self.message.receives += [(peer, by_rank[peer]) for peer in self.peers]
        self.result |= dict.fromkeys(((target, band) for band in self.bands), merge(by_rank, shares, self._afterwards))
        return before

    def _share_lines(self, source: str, target: str) -> list[Instruction]:
        if not self.peers:
            return []
        whole, own = self.result[target, self.bands[0]], self.allocate(source, len(self.geometry.own))
        for peer in self.peers:
            lines = self._lines(whole, self.geometry.share(peer))
            incoming = self.allocate(source, len(self.geometry.share(peer)))
            self.message.sends.append((peer, own))
            self.message.receives.append((peer, incoming))
            self._afterwards.append(Copy(lines, Lines(incoming, 0, lines.length)))
        lines = self._lines(whole, self.geometry.own)
        return [Copy(Lines(own, 0, lines.length), lines)]
