"""The ways in which a rank can fit its share into memory. They all compute the same thing."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from halovae._util.arithmetic import ceil_div
from halovae.runtime.planning.geometry import divide

# Where a stream's caches are between two chunks:
#   in-place  in a bank on the device, which the stages read and write directly
#   copied    in a bank on the device; stages work on copies, so that their addresses never change (for CUDA graphs)
#   host      in a bank in pinned host memory; stages work on copies
#   dropped   nowhere, because no chunk follows
CachePlace: TypeAlias = Literal["in-place", "copied", "host", "dropped"]


@dataclass(frozen=True)
class Arrangement:
    bands_per_rank: int
    slice_lines: int  # the most lines that a sliced stage, such as attention, takes in one call
    caches: CachePlace = "in-place"
    offload_activations: bool = False  # a band keeps its activations on the host while the other bands run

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
