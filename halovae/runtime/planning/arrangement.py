"""The ways in which a rank can fit its share into memory. They all compute the same thing."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from halovae._util.arithmetic import ceil_div
from halovae.runtime.planning.geometry import divide

# Where a stream's caches are between two chunks:
#   in-place     in a bank on the device, which the stages read and write directly
#   alternating  likewise, but in two banks that take turns, so that the addresses repeat (for CUDA graphs)
#   copied       in one bank on the device; stages work on copies (for CUDA graphs, if two banks do not fit)
#   host         in a bank in pinned host memory; stages work on copies
#   dropped      nowhere, because no chunk follows
CachePlace: TypeAlias = Literal["in-place", "alternating", "copied", "host", "dropped"]


@dataclass(frozen=True)
class Arrangement:
    bands_per_rank: int
    slice_lines: int  # the most lines that a sliced stage, such as attention, takes in one call
    caches: CachePlace = "in-place"
    offload_activations: bool = False  # a band keeps its activations on the host while the other bands run
    joined: bool = False  # a stage may leave some of its work to the next, which takes more scratch

    @property
    def stages_use_bank(self) -> bool:
        """Whether stages read and write the caches where they are kept."""
        return self.caches in ("in-place", "alternating")

    @property
    def is_resident(self) -> bool:
        return self.caches != "host" and not self.offload_activations

    def slices(self, band: range) -> list[range]:
        """Returns the lines of each call of a sliced stage."""
        return divide(band, ceil_div(len(band), self.slice_lines))

    def __str__(self) -> str:
        """Users know the bands of one rank as its tiles."""
        tiles = "1 tile" if self.bands_per_rank == 1 else f"{self.bands_per_rank} tiles"
        offloaded = []
        if self.caches == "host":
            offloaded.append("caches")
        if self.offload_activations:
            offloaded.append("waiting activations")
        if not offloaded:
            return f"{tiles}, all resident"
        return f"{tiles}, {' and '.join(offloaded)} on the host"
