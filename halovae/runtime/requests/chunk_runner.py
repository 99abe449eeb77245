"""What a stream needs of whatever computes its chunks: a BandRunner or a TileRunner."""

from typing import Protocol

from torch import Tensor

from halovae.runtime.ranks.gathering import ResultPieces


class ChunkRunner(Protocol):
    """Computes one stream's chunks on this rank. A chunk is (B, C, T, H, W), and holds whole frames."""

    def reserve(self, chunk: Tensor) -> ResultPieces:
        """Takes all the memory that the chunk will need. It may raise: the other ranks have not begun the chunk yet."""

    def compute(self, chunk: Tensor, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        """Fills `own`, this rank's piece, and returns any error. The arguments are as for `Executor.run`."""

    def close(self) -> None:
        """Gives back what the stream holds."""
