"""The instructions of one exchange. A band's neighbour is a copy away on this rank, or a message away on another.

Ranks trade only what lies at the two ends of their shares, so they need not agree on how many bands each has. All of
an exchange's messages travel in one call, from one buffer into another.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum

from halovae.bundle.manifest import Exchange, Halo, TensorSpec
from halovae.runtime.planning.dataflow import Dataflow
from halovae.runtime.planning.instructions import (
    Buffer,
    Communicate,
    Copy,
    Fill,
    Instruction,
    Lines,
    Merge,
    Packet,
    Region,
    Spread,
    Wait,
    aligned,
)

_WORDS = TensorSpec("float32", ("any",))
_WORD_BYTES = 4


class PacketLayout:
    """A rank's tensors lie in the order in which they are given, so sender and receiver must give them in one order.

    The "ranks" -1 and `ranks` are room before and after the packet, which does not travel.
    """

    def __init__(self, contents: Mapping[tuple[int, Hashable], Buffer], ranks: int) -> None:
        """`contents` holds a buffer of the right shape for each rank and name."""
        offsets, bytes_by_rank, end = {}, dict.fromkeys(range(-1, ranks + 1), 0), 0
        for rank, name in sorted(contents, key=lambda key: key[0]):
            nbytes = aligned(contents[rank, name].nbytes)
            offsets[rank, name] = end
            bytes_by_rank[rank] += nbytes
            end += nbytes
        whole = _words(end)
        self.regions = {key: replace(buffer, region=Region(whole, offsets[key])) for key, buffer in contents.items()}
        room_before, *messages, _ = bytes_by_rank.values()
        self.packet = Packet(replace(_words(sum(messages)), region=Region(whole, room_before)), messages)


def _words(nbytes: int) -> Buffer:
    return Buffer(_WORDS, (nbytes // _WORD_BYTES,))


class Side(IntEnum):
    """One end of a band. Its value is the step that leads to the neighbour there, be it a band or a rank."""

    BEFORE = -1
    AFTER = 1

    @property
    def opposite(self) -> "Side":
        return Side(-self)


def _has_line(halo: Halo, side: Side) -> bool:
    """Whether a halo has the line on this side. A strided convolution may not need the line before its band."""
    return side == Side.AFTER or halo.before


def _spread(targets: list[Buffer], source: Buffer) -> list[Instruction]:
    return [Spread(targets, source)] if targets else []


def empty_exchange(title: str, ranks: int) -> list[Instruction]:
    """Returns what a rank with no lines does. Every rank of a group must take part in each call."""
    nothing = PacketLayout({}, ranks).packet
    messages = Communicate(title, nothing, nothing)
    return [messages, Wait(messages)]


class ExchangeWriter:
    """Call `offer` whenever a band makes one of the exchange's inputs, then `start`, then `finish`.

    Each returns the instructions to run at that point. After them, `outputs` holds what the bands have received.
    """

    def __init__(self, flow: Dataflow, exchange: Exchange, title: str) -> None:
        self.started = False
        self.outputs: dict[tuple[str, range], Buffer] = {}  # by tensor and band
        self._exchange, self._geometry, self._bands = exchange, flow.geometry, flow.bands
        self._band_dim, self._new_buffer = flow.manifest.band_dim, flow.new_buffer
        self._peers = [rank for rank in range(len(flow.geometry.shares)) if rank != flow.geometry.rank]
        self._inputs: dict[tuple[str, range], Buffer] = {}
        self._after_arrival: list[Instruction] = []
        self._late_reflections: list[Instruction] = []

        for halo in exchange.halos:
            for band in flow.bands:
                self.outputs[halo.target, band] = flow.new_buffer(halo.target, len(band))
        for target in exchange.gathers.values():
            self._give_to_all_bands(target, flow.new_buffer(target, flow.geometry.full))

        outgoing, incoming = self._lay_out_messages(flow.strided_halos)
        self._outgoing, self._incoming = outgoing.regions, incoming.regions
        self._messages = Communicate(title, outgoing.packet, incoming.packet)
        for halo in exchange.halos:
            if flow.strided_halos:
                self._leave_lines_where_they_arrive(halo)
            else:
                self._copy_lines_on_arrival(halo)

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
        if self._geometry.ranks > 1:
            instructions.append(self._messages)
        return instructions

    def finish(self) -> list[Instruction]:
        instructions: list[Instruction] = [Wait(self._messages)] if self._geometry.ranks > 1 else []
        return instructions + self._after_arrival + self._late_reflections

    def _lay_out_messages(self, strided_halos: bool) -> tuple[PacketLayout, PacketLayout]:
        """Returns the layouts of what this rank sends, and of what it receives."""
        geometry = self._geometry
        outgoing: dict[tuple[int, Hashable], Buffer] = {}
        incoming: dict[tuple[int, Hashable], Buffer] = {}
        for peer in self._peers:
            for source in self._exchange.moments:
                outgoing[peer, source] = incoming[peer, source] = self._new_buffer(source, 0)  # moments have no lines
            for source in self._exchange.gathers:
                outgoing[peer, source] = self._new_buffer(source, len(geometry.own_share))
                incoming[peer, source] = self._new_buffer(source, len(geometry.share(peer)))
        for halo in self._exchange.halos:
            line = self._new_line_buffer(halo)
            for side in Side:
                peer = geometry.rank + side
                if peer in self._peers and _has_line(halo, side.opposite):
                    outgoing[peer, halo] = line
                if peer in self._peers and _has_line(halo, side):
                    incoming[peer, halo] = line
            if strided_halos and halo.before and self._peers:  # room for a halo's other line, if that is made here
                incoming[-1, halo] = incoming[geometry.ranks, halo] = line
        return PacketLayout(outgoing, geometry.ranks), PacketLayout(incoming, geometry.ranks)

    # Halos

    def _arriving_line(self, halo: Halo, band: range, side: Side) -> Buffer | None:
        """Returns the line outside `band` on this side, if it comes from another rank."""
        outer_band = self._bands[0] if side == Side.BEFORE else self._bands[-1]
        peer = self._geometry.rank + side
        if band != outer_band or peer not in self._peers:
            return None
        return self._incoming.get((peer, halo))

    def _leave_lines_where_they_arrive(self, halo: Halo) -> None:
        """Makes the outer bands' halos views of the buffer that the messages arrive in."""
        for band in (self._bands[0], self._bands[-1]):
            before, after = (self._arriving_line(halo, band, side) for side in Side)
            if after is not None and not halo.before:
                self.outputs[halo.target, band] = after
            elif before is not None or after is not None:
                first = (before or self._incoming[-1, halo]).region
                second = (after or self._incoming[self._geometry.ranks, halo]).region
                assert first is not None and second is not None
                both = first._replace(line_step=second.offset - first.offset)
                self.outputs[halo.target, band] = replace(self.outputs[halo.target, band], region=both)

    def _copy_lines_on_arrival(self, halo: Halo) -> None:
        for band, side in ((self._bands[0], Side.BEFORE), (self._bands[-1], Side.AFTER)):
            line = self._arriving_line(halo, band, side)
            if line is not None:
                self._after_arrival.append(Copy(self._halo_line(halo, band, side), Lines(line, 0, 1)))

    def _edges(self, halo: Halo, band: range, buffer: Buffer) -> list[Instruction]:
        """Sends the band's outermost lines to its neighbours. Where the frame ends, it pads the band instead."""
        if halo.edge == "zeros" and len(band) == self._geometry.full:
            halo_buffer = self.outputs[halo.target, band]
            return [Fill(Lines(halo_buffer, 0, halo_buffer.shape[self._band_dim]), 0)]  # both ends in one launch
        instructions: list[Instruction] = []
        for side in Side:
            has_neighbour = band.start > 0 if side == Side.BEFORE else band.stop < self._geometry.full
            if has_neighbour:
                if _has_line(halo, side.opposite):
                    instructions.append(self._copy_to_neighbour(halo, band, buffer, side))
            elif _has_line(halo, side):
                instructions += self._pad(halo, band, buffer, side)
        return instructions

    def _copy_to_neighbour(self, halo: Halo, band: range, buffer: Buffer, side: Side) -> Copy:
        neighbour = self._bands.index(band) + side
        is_on_this_rank = 0 <= neighbour < len(self._bands)
        if is_on_this_rank:
            target = self._halo_line(halo, self._bands[neighbour], side.opposite)
        else:
            target = Lines(self._outgoing[self._geometry.rank + side, halo], 0, 1)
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

    def _line_from_edge(self, buffer: Buffer, side: Side, distance: int) -> Lines:
        if side == Side.BEFORE:
            return Lines(buffer, distance, 1)
        return Lines(buffer, buffer.shape[self._band_dim] - 1 - distance, 1)

    def _halo_line(self, halo: Halo, band: range, side: Side) -> Lines:
        """Returns the place of the line that lies just outside `band`."""
        return self._line_from_edge(self.outputs[halo.target, band], side, 0)

    def _new_line_buffer(self, halo: Halo) -> Buffer:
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
            by_rank[peer] = self._incoming[peer, source]
        of_frame, merge_ranks = self._merged(target, by_rank, shares)
        self._after_arrival += merge_ranks
        self._give_to_all_bands(target, of_frame)
        return merge_bands + _spread([self._outgoing[peer, source] for peer in self._peers], own)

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
        frame = self.outputs[target, self._bands[0]]
        for peer in self._peers:
            place = self._place_in_frame(frame, self._geometry.share(peer))
            self._after_arrival.append(Copy(place, Lines(self._incoming[peer, source], 0, place.length)))
        own_place = self._place_in_frame(frame, self._geometry.own_share)
        first, *others = (self._outgoing[peer, source] for peer in self._peers)
        return [Copy(Lines(first, 0, own_place.length), own_place), *_spread(others, first)]

    def _place_in_frame(self, frame: Buffer, latent_lines: range) -> Lines:
        scale = frame.shape[self._band_dim] // self._geometry.full
        return Lines(frame, latent_lines.start * scale, len(latent_lines) * scale)

    def _give_to_all_bands(self, name: str, buffer: Buffer) -> None:
        for band in self._bands:
            self.outputs[name, band] = buffer
