"""The instructions of one exchange. A band's neighbour is a copy away on this rank, or a message away on another.

Ranks trade only the lines around their shares, so they need not agree on how many bands each has. All of an
exchange's messages travel in one call, from one buffer into another.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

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
    Sum,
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


class _Stretch(NamedTuple):
    """Lines that are neighbours both in a halo and in the frame. They are the tensor's own lines, not latent ones."""

    place: int  # of the first, in the halo
    lines: range  # of the frame


def _halo_sources(halo: Halo, lines: range, full: int) -> list[int | None]:
    """Returns, for each line of the halo around `lines`, the one of the frame's `full` that it is. None is zeros."""
    last = full - 1

    def source(line: int) -> int | None:
        nearest = min(max(line, 0), last)
        if nearest == line or halo.edge == "replicate":
            return nearest
        return {"reflect": 2 * nearest - line, "circular": line % full}.get(halo.edge)

    around = (*range(lines.start - halo.before, lines.start), *range(lines.stop, lines.stop + halo.after))
    return [source(line) for line in around]


def _stretches(sources: Sequence[int | None], within: range) -> list[_Stretch]:
    """Returns those of a halo's lines, or of a message's, that lie `within` some lines of the frame."""
    found: list[_Stretch] = []
    for place, line in enumerate(sources):
        if line is None or line not in within:
            continue
        if found and found[-1].lines.stop == line and found[-1].place + len(found[-1].lines) == place:
            found[-1] = _Stretch(found[-1].place, range(found[-1].lines.start, line + 1))
        else:
            found.append(_Stretch(place, range(line, line + 1)))
    return found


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

        for halo in exchange.halos:
            for band in flow.bands:
                self.outputs[halo.target, band] = flow.new_buffer(halo.target, len(band))
        for target in exchange.gathers.values():
            self._give_to_all_bands(target, flow.new_buffer(target, flow.geometry.full))

        self._scales = {halo: flow.shape(halo.source, 1)[self._band_dim] for halo in exchange.halos}
        self._band_at = {line: band for band in flow.bands for line in band}
        self._copies: dict[tuple[str, range], list[tuple[Lines, range]]] = defaultdict(list)  # of a band's own lines
        self._senders = {(halo.source, band) for halo in exchange.halos for band in (self._bands[0], self._bands[-1])}
        outgoing, incoming = self._lay_out_messages(flow.strided_halos)
        self._outgoing, self._incoming = outgoing.regions, incoming.regions
        self._messages = Communicate(title, outgoing.packet, incoming.packet)
        for halo in exchange.halos:
            if flow.strided_halos and halo.is_thin and halo.edge != "circular":
                self._leave_lines_where_they_arrive(halo)
            self._route(halo)

    def offer(self, name: str, band: range, buffer: Buffer) -> list[Instruction]:
        """Copies out what other bands need of `buffer`, at once, so that the buffer need not outlive its readers."""
        self._inputs[name, band] = buffer
        instructions: list[Instruction] = []
        for halo in self._exchange.halos:
            if halo.source == name:
                instructions += self._zeros(halo, band)
        for target, lines in self._copies[name, band]:
            instructions.append(Copy(target, Lines(buffer, lines.start, len(lines))))
        if name in self._exchange.gathers:
            instructions += self._gather_band(self._exchange.gathers[name], band, buffer)
        return instructions

    @property
    def can_start_early(self) -> bool:
        """Whether all that other ranks need is at hand, so that it can travel while the inner bands are computed."""
        return not self._exchange.needs_all_bands and self._senders <= self._inputs.keys()

    def start(self) -> list[Instruction]:
        self.started = True
        instructions = []
        for source, target in (self._exchange.moments | self._exchange.sums).items():
            instructions += self._trade_totals(source, target)
        for source, target in self._exchange.gathers.items():
            instructions += self._trade_shares(source, target)
        if self._geometry.ranks > 1:
            instructions.append(self._messages)
        return instructions

    def finish(self) -> list[Instruction]:
        instructions: list[Instruction] = [Wait(self._messages)] if self._geometry.ranks > 1 else []
        return instructions + self._after_arrival

    def _lay_out_messages(self, strided_halos: bool) -> tuple[PacketLayout, PacketLayout]:
        """Returns the layouts of what this rank sends, and of what it receives."""
        geometry = self._geometry
        outgoing: dict[tuple[int, Hashable], Buffer] = {}
        incoming: dict[tuple[int, Hashable], Buffer] = {}
        for peer in self._peers:
            for source in (*self._exchange.moments, *self._exchange.sums):
                outgoing[peer, source] = incoming[peer, source] = self._new_buffer(source, 0)  # they have no lines
            for source in self._exchange.gathers:
                outgoing[peer, source] = self._new_buffer(source, len(geometry.own_share))
                incoming[peer, source] = self._new_buffer(source, len(geometry.share(peer)))
        for halo in self._exchange.halos:
            for peer in self._peers:
                if sent := self._message(halo, geometry.rank, peer):
                    outgoing[peer, halo] = self._new_lines(halo, len(sent))
                if received := self._message(halo, peer, geometry.rank):
                    incoming[peer, halo] = self._new_lines(halo, len(received))
            if strided_halos and halo.is_thin and halo.before and self._peers:
                # This is room for a halo's other line, if that is made here.
                incoming[-1, halo] = incoming[geometry.ranks, halo] = self._new_lines(halo, 1)
        return PacketLayout(outgoing, geometry.ranks), PacketLayout(incoming, geometry.ranks)

    # Halos

    def _lines(self, halo: Halo, latent_lines: range) -> range:
        return range(latent_lines.start * self._scales[halo], latent_lines.stop * self._scales[halo])

    def _sources(self, halo: Halo, latent_lines: range) -> list[int | None]:
        return _halo_sources(halo, self._lines(halo, latent_lines), self._geometry.full * self._scales[halo])

    def _message(self, halo: Halo, sender: int, receiver: int) -> list[int]:
        """Returns the lines of the frame that one rank sends to another. A wide halo reaches past a thin share."""
        owned = self._lines(halo, self._geometry.share(sender))
        wanted = self._sources(halo, self._geometry.share(receiver))
        return sorted({line for line in wanted if line is not None and line in owned})

    def _leave_lines_where_they_arrive(self, halo: Halo) -> None:
        """Makes the outer bands' thin halos views of the buffer that the messages arrive in."""
        rank = self._geometry.rank
        for band in (self._bands[0], self._bands[-1]):
            has_arrival_before = halo.before and band == self._bands[0] and rank - 1 in self._peers
            has_arrival_after = band == self._bands[-1] and rank + 1 in self._peers
            if has_arrival_after and not halo.before:
                self.outputs[halo.target, band] = self._incoming[rank + 1, halo]
            elif has_arrival_before or has_arrival_after:
                first = self._incoming[rank - 1 if has_arrival_before else -1, halo].region
                second = self._incoming[rank + 1 if has_arrival_after else self._geometry.ranks, halo].region
                assert first is not None and second is not None
                both = first._replace(line_step=second.offset - first.offset)
                self.outputs[halo.target, band] = replace(self.outputs[halo.target, band], region=both)

    def _route(self, halo: Halo) -> None:
        """Finds the copies that fill the outgoing messages and each band's halo."""
        rank = self._geometry.rank
        for peer in self._peers:
            if (peer, halo) in self._outgoing:
                senders = self._copy_from_bands(halo, self._message(halo, rank, peer), self._outgoing[peer, halo])
                self._senders.update((halo.source, band) for band in senders)
        arrivals = {peer: self._message(halo, peer, rank) for peer in self._peers if (peer, halo) in self._incoming}
        for band in self._bands:
            sources, target = self._sources(halo, band), self.outputs[halo.target, band]
            self._copy_from_bands(halo, sources, target)
            for peer, message in arrivals.items():
                for place, lines in _stretches(sources, self._lines(halo, self._geometry.share(peer))):
                    is_in_place = target.region is not None and (peer > rank) == (place == halo.before)
                    if not is_in_place:
                        arrived = Lines(self._incoming[peer, halo], message.index(lines.start), len(lines))
                        self._after_arrival.append(Copy(Lines(target, place, len(lines)), arrived))

    def _copy_from_bands(self, halo: Halo, sources: Sequence[int | None], target: Buffer) -> list[range]:
        """Has this rank's bands copy those of `sources` that they hold into `target`, and returns those bands."""
        latent_lines = {line // self._scales[halo] for line in sources if line is not None}
        holders = [self._band_at[line] for line in sorted(latent_lines) if line in self._band_at]
        holders = list(dict.fromkeys(holders))
        for band in holders:
            own = self._lines(halo, band)
            for place, lines in _stretches(sources, own):
                in_band = range(lines.start - own.start, lines.stop - own.start)
                self._copies[halo.source, band].append((Lines(target, place, len(lines)), in_band))
        return holders

    def _zeros(self, halo: Halo, band: range) -> list[Instruction]:
        """Fills the lines of a band's halo that are zeros."""
        instructions: list[Instruction] = []
        place = 0
        for is_zero, lines in groupby(line is None for line in self._sources(halo, band)):
            count = len(list(lines))
            if is_zero:
                instructions.append(Fill(Lines(self.outputs[halo.target, band], place, count), 0))
            place += count
        return instructions

    def _new_lines(self, halo: Halo, count: int) -> Buffer:
        halo_buffer = self.outputs[halo.target, self._bands[0]]
        shape = list(halo_buffer.shape)
        shape[self._band_dim] = count
        return Buffer(halo_buffer.spec, tuple(shape))

    # Moments and sums

    def _trade_totals(self, source: str, target: str) -> list[Instruction]:
        """Combines the moments or the sums of this rank's bands, sends them to every peer, and combines all ranks'."""
        by_band = [self._inputs[source, band] for band in self._bands]
        own, combine_bands = self._combined(source, target, by_band, self._bands)
        shares = self._geometry.shares
        by_rank = [own] * len(shares)
        for peer in self._peers:
            by_rank[peer] = self._incoming[peer, source]
        of_frame, combine_ranks = self._combined(source, target, by_rank, shares)
        self._after_arrival += combine_ranks
        self._give_to_all_bands(target, of_frame)
        return combine_bands + _spread([self._outgoing[peer, source] for peer in self._peers], own)

    def _combined(
        self, source: str, target: str, parts: list[Buffer], ranges: Sequence[range]
    ) -> tuple[Buffer, list[Instruction]]:
        if len(parts) == 1:
            return parts[0], []
        total = self._new_buffer(target, 0)
        if source in self._exchange.sums:
            return total, [Sum(total, parts)]
        return total, [Merge(total, parts, [len(lines) for lines in ranges])]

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
