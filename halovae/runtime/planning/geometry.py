"""How a frame is divided: into one share for each rank, and each share into bands. Lengths are in latent lines."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from halovae.bundle.manifest import Manifest
from halovae.bundle.sizes import Sizes
from halovae.bundle.traits import PartName
from halovae.errors import InputError

MAX_SIDE = 16384  # pixels


def divide(lines: range, count: int) -> list[range]:
    """Divides `lines` into at most `count` ranges, none of them empty, as evenly as it can."""
    count = min(count, len(lines))
    if count == 0:
        return []
    borders = [lines.start + index * len(lines) // count for index in range(count + 1)]
    return [range(start, stop) for start, stop in pairwise(borders)]


@dataclass(frozen=True)
class Geometry:
    """A frame, as one rank sees it."""

    full: int  # the frame's lines along the axis that bands divide
    across: int  # the length of each line
    rank: int = 0
    ranks: int = 1
    batch: int = 1  # items that run together: clips, stills or tiles
    grid_bytes: int = 0  # if it is a tile: the whole frames that it is cut from and stitched into
    frames: int = 1  # the latent frames that stores have room for

    @cached_property
    def shares(self) -> list[range]:
        """The lines of each rank that has any. With more ranks than lines, the last ranks have none."""
        return divide(range(self.full), self.ranks)

    def share(self, rank: int) -> range:
        shares = self.shares
        return shares[rank] if rank < len(shares) else range(self.full, self.full)

    @property
    def own_share(self) -> range:
        return self.share(self.rank)

    def bands(self, bands_per_rank: int) -> list[range]:
        """Returns this rank's bands."""
        return divide(self.own_share, bands_per_rank)

    def sizes(self, manifest: Manifest, lines: int) -> Sizes:
        """Returns the values of the manifest's symbols for a band of `lines`."""
        return manifest.sizes(lines, self.across, self.full, self.batch, self.frames)


def check_size(manifest: Manifest, part: PartName, height: int, width: int) -> None:
    """Raises InputError unless the part can run on frames of this many pixels."""
    stride = manifest.traits.stride
    min_side = stride * manifest.parts[part].min_side
    if height % stride or width % stride:
        raise InputError(f"height and width must be multiples of {stride}, found {height}x{width}; pad or crop")
    if min(height, width) < min_side or max(height, width) > MAX_SIDE:
        raise InputError(f"{height}x{width} pixels is beyond the limits of {min_side} to {MAX_SIDE} a side")
