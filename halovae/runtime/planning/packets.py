"""Lays the tensors that a rank sends, or those that it receives, end to end in one buffer."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from halovae.bundle.manifest import TensorSpec
from halovae.runtime.planning.instructions import Buffer, Packet, Region, aligned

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
