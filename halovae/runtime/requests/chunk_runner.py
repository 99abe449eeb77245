"""What a request needs of whatever computes its chunks: a BandRunner or a TileRunner."""

from typing import NamedTuple, Protocol

from torch import Tensor

from halovae.runtime.planning.planner import ANY_LENGTH
from halovae.runtime.ranks.gathering import ResultPieces
from halovae.runtime.requests.timeline import Chunk


class Capacity(NamedTuple):
    """How much a rank can do at once. Ranks have their own memory, so they compare, and all take the least."""

    items: int  # of a batch
    chunk_length: int = ANY_LENGTH  # in steps


class ChunkRunner(Protocol):
    """Computes one request's chunks on this rank. A chunk is (B, C, T, H, W), and holds whole frames."""

    def open(self, clips: Tensor, most: Capacity) -> Capacity:
        """Plans for whole clips, or for a stream that starts with `clips`. Returns how much it will take at once."""

    def reserve(self, chunk: Chunk) -> ResultPieces:
        """Takes all the memory that such a chunk needs. It may raise: the other ranks have not begun the chunk yet."""

    def graph_count(self) -> int:
        """Returns how many CUDA graphs with exchanges in them it would replay."""

    def compute(self, chunk: Chunk, own: Tensor, not_finite: Tensor, failure: Exception | None) -> Exception | None:
        """Fills `own`, this rank's piece, and returns any error. The arguments are as for `Executor.run`."""

    def restart(self) -> None:
        """Makes the next chunk the first of a clip."""

    def use_less_memory(self) -> None:
        """Gives back what it holds, and makes smaller plans from now on. It must be opened again."""

    def close(self) -> None:
        """Gives back what it holds."""
