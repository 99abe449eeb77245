"""The instructions of one exchange. A band's neighbour is a copy away on this rank, or a message away on another.

Ranks trade only what lies at the two ends of their shares, so they need not agree on how many bands each has.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum

from halovae.bundle.manifest import Exchange, Halo
from halovae.runtime.planning.geometry import Geometry
from halovae.runtime.planning.instructions import Buffer, Communicate, Copy, Fill, Instruction, Lines, Merge, Wait


class Side(IntEnum):
    """One end of a band. Its value is the step that leads to the neighbour there, be it a band or a rank."""

    BEFORE = -1
    AFTER = 1

    @property
    def opposite(self) -> "Side":
        return Side(-self)


def _has_line(halo: Halo, side: Side) -> bool:
    """Every halo has the line after its band. A strided convolution may not need the line before."""
    return side == Side.AFTER or halo.before


class ExchangeWriter:
    """Call `offer` whenever a band makes one of the exchange's inputs, then `start`, then `finish`.

    Each returns the instructions to run at that point. After them, `outputs` holds what the bands have received.
    """

    def __init__(
        self,
        exchange: Exchange,
        title: str,
        geometry: Geometry,
        bands: Sequence[range],
        band_dim: int,
        new_buffer: Callable[[str, int], Buffer],
    ) -> None:
        """`new_buffer` takes the name of a program's tensor and a number of latent lines."""
        self.started = False
        self.outputs: dict[tuple[str, range], Buffer] = {}  # by tensor and band
        self._exchange, self._geometry, self._bands = exchange, geometry, bands
        self._band_dim, self._new_buffer = band_dim, new_buffer
        self._peers = [rank for rank in range(len(geometry.shares)) if rank != geometry.rank]
        self._messages = Communicate(title)
        self._inputs: dict[tuple[str, range], Buffer] = {}
        self._outgoing_lines: dict[tuple[Halo, Side], Buffer] = {}
        self._after_arrival: list[Instruction] = []
        self._late_reflections: list[Instruction] = []

        for halo in exchange.halos:
            for band in bands:
                self.outputs[halo.target, band] = new_buffer(halo.target, len(band))
        for target in exchange.gathers.values():
            self._give_to_all_bands(target, new_buffer(target, geometry.full))

    def offer(self, name: str, band: range, buffer: Buffer) -> list[Instruction]:
        """Copies out what other bands need of `buffer`, at once, so that the buffer need not outlive its readers."""
        self._inputs[name, band] = buffer
        instructions = []
        for halo in self._exchange.halos:
            if halo.source == name:
                instructions += self._edges(halo, band, buffer)
        if name in self._exchange.gathers:
            instructions += self._gather_band(self._exchange.gathers[name], band, buffer)
        return instructions

    @property
    def can_start_early(self) -> bool:
        """Whether all that other ranks need is at hand, so that it can travel while the inner bands are computed."""
        if self._exchange.moments or self._exchange.gathers:
            return False  # those need every band
        outer_bands = (self._bands[0], self._bands[-1])
        return all((halo.source, band) in self._inputs for halo in self._exchange.halos for band in outer_bands)

    def start(self) -> list[Instruction]:
        self.started = True
        instructions = []
        for source, target in self._exchange.moments.items():
            instructions += self._trade_moments(source, target)
        for source, target in self._exchange.gathers.items():
            instructions += self._trade_shares(source, target)
        for halo in self._exchange.halos:
            self._trade_edge(halo, self._bands[0], Side.BEFORE)
            self._trade_edge(halo, self._bands[-1], Side.AFTER)
        if self._peers:
            instructions.append(self._messages)
        return instructions

    def finish(self) -> list[Instruction]:
        instructions: list[Instruction] = [Wait(self._messages)] if self._peers else []
        return instructions + self._after_arrival + self._late_reflections

    # Halos

    def _edges(self, halo: Halo, band: range, buffer: Buffer) -> list[Instruction]:
        """At each end, the band's outermost line goes to its neighbour. Where the frame ends, the band pads itself."""
        if halo.edge == "zeros" and len(band) == self._geometry.full:
            halo_buffer = self.outputs[halo.target, band]
            return [Fill(Lines(halo_buffer, 0, halo_buffer.shape[self._band_dim]), 0)]  # both ends in one launch
        instructions: list[Instruction] = []
        for side in Side:
            if self._has_neighbour(band, side):
                if _has_line(halo, side.opposite):
                    instructions.append(self._copy_to_neighbour(halo, band, buffer, side))
            elif _has_line(halo, side):
                instructions += self._pad(halo, band, buffer, side)
        return instructions

    def _has_neighbour(self, band: range, side: Side) -> bool:
        if side == Side.BEFORE:
            return band.start > 0
        return band.stop < self._geometry.full

    def _copy_to_neighbour(self, halo: Halo, band: range, buffer: Buffer, side: Side) -> Copy:
        neighbour = self._bands.index(band) + side
        is_on_this_rank = 0 <= neighbour < len(self._bands)
        if is_on_this_rank:
            target = self._halo_line(halo, self._bands[neighbour], side.opposite)
        else:
            self._outgoing_lines[halo, side] = self._new_line_buffer(halo)
            target = Lines(self._outgoing_lines[halo, side], 0, 1)
        return Copy(target, self._line_from_edge(buffer, side, 0))

    def _pad(self, halo: Halo, band: range, buffer: Buffer, side: Side) -> list[Instruction]:
        target = self._halo_line(halo, band, side)
        if halo.edge == "zeros":
            return [Fill(target, 0)]
        if halo.edge == "replicate":
            return [Copy(target, self._line_from_edge(buffer, side, 0))]
        if buffer.shape[self._band_dim] > 1:
            return [Copy(target, self._line_from_edge(buffer, side, 1))]
        # To reflect is to take the second line from the edge. A band of one line gets that from its neighbour, later.
        self._late_reflections.append(Copy(target, self._halo_line(halo, band, side.opposite)))
        return []

    def _trade_edge(self, halo: Halo, outer_band: range, side: Side) -> None:
        peer = self._geometry.rank + side
        if peer not in self._peers:
            return
        if _has_line(halo, side.opposite):
            self._messages.sends.append((peer, self._outgoing_lines[halo, side]))
        if _has_line(halo, side):
            incoming = self._new_line_buffer(halo)
            self._messages.receives.append((peer, incoming))
            self._after_arrival.append(Copy(self._halo_line(halo, outer_band, side), Lines(incoming, 0, 1)))

    def _line_from_edge(self, buffer: Buffer, side: Side, distance: int) -> Lines:
        if side == Side.BEFORE:
            return Lines(buffer, distance, 1)
        return Lines(buffer, buffer.shape[self._band_dim] - 1 - distance, 1)

    def _halo_line(self, halo: Halo, band: range, side: Side) -> Lines:
        """Returns the place of the line that lies just outside `band`."""
        return self._line_from_edge(self.outputs[halo.target, band], side, 0)

    def _new_line_buffer(self, halo: Halo) -> Buffer:
        """A message must be contiguous, and one line of a halo's buffer is not."""
        halo_buffer = self.outputs[halo.target, self._bands[0]]
        shape = list(halo_buffer.shape)
        shape[self._band_dim] = 1
        return Buffer(halo_buffer.spec, tuple(shape))

    # Moments

    def _trade_moments(self, source: str, target: str) -> list[Instruction]:
        """Merges the moments of this rank's bands, sends them to every peer, and merges those of all ranks."""
        by_band = [self._inputs[source, band] for band in self._bands]
        own, merge_bands = self._merged(target, by_band, self._bands)
        shares = self._geometry.shares
        by_rank = [own] * len(shares)
        for peer in self._peers:
            by_rank[peer] = self._new_buffer(source, 0)  # moments have no lines
            self._messages.sends.append((peer, own))
            self._messages.receives.append((peer, by_rank[peer]))
        of_frame, merge_ranks = self._merged(target, by_rank, shares)
        self._after_arrival += merge_ranks
        self._give_to_all_bands(target, of_frame)
        return merge_bands

    def _merged(self, name: str, moments: list[Buffer], ranges: Sequence[range]) -> tuple[Buffer, list[Instruction]]:
        if len(moments) == 1:
            return moments[0], []
        merged = self._new_buffer(name, 0)
        return merged, [Merge(merged, moments, [len(lines) for lines in ranges])]

    # Gathers

    def _gather_band(self, target: str, band: range, buffer: Buffer) -> list[Instruction]:
        if len(band) == self._geometry.full:  # the band is the frame already
            self.outputs[target, band] = buffer
            return []
        place = self._place_in_frame(self.outputs[target, band], band)
        return [Copy(place, Lines(buffer, 0, place.length))]

    def _trade_shares(self, source: str, target: str) -> list[Instruction]:
        """Sends this rank's share of the frame to every peer, and puts theirs in their places."""
        if not self._peers:
            return []
        frame, own_share = self.outputs[target, self._bands[0]], self._geometry.own_share
        outgoing = self._new_buffer(source, len(own_share))
        for peer in self._peers:
            share = self._geometry.share(peer)
            incoming, place = self._new_buffer(source, len(share)), self._place_in_frame(frame, share)
            self._messages.sends.append((peer, outgoing))
            self._messages.receives.append((peer, incoming))
            self._after_arrival.append(Copy(place, Lines(incoming, 0, place.length)))
        own_place = self._place_in_frame(frame, own_share)
        return [Copy(Lines(outgoing, 0, own_place.length), own_place)]

    def _place_in_frame(self, frame: Buffer, latent_lines: range) -> Lines:
        scale = frame.shape[self._band_dim] // self._geometry.full
        return Lines(frame, latent_lines.start * scale, len(latent_lines) * scale)

    def _give_to_all_bands(self, name: str, buffer: Buffer) -> None:
        for band in self._bands:
            self.outputs[name, band] = buffer
