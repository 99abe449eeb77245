"""How a frame is divided among ranks and tiles. Lengths are in latent lines."""

from dataclasses import dataclass
from itertools import pairwise

from halovae.bundle.manifest import Manifest
from halovae.bundle.sizes import Sizes


def divide(lines: range, parts: int) -> list[range]:
    """At most `parts` runs, none empty, as even as they can be."""
    parts = min(parts, len(lines))
    cuts = [lines.start + index * len(lines) // parts for index in range(parts + 1)] if parts else []
    return [range(start, stop) for start, stop in pairwise(cuts)]


@dataclass(frozen=True)
class Geometry:
    full: int  # along the axis that bands divide
    across: int
    rank: int = 0
    ranks: int = 1
    batch: int = 1

    @property
    def shares(self) -> list[range]:
        """The lines of each rank that has any. With more ranks than lines, the last ranks have none."""
        return divide(range(self.full), self.ranks)

    def share(self, rank: int) -> range:
        shares = self.shares
        return shares[rank] if rank < len(shares) else range(self.full, self.full)

    @property
    def own(self) -> range:
        return self.share(self.rank)

    def sizes(self, manifest: Manifest, lines: int) -> Sizes:
        """The values of the manifest's symbols for a band of `lines`."""
        return manifest.sizes(lines, self.across, self.full, self.batch)
