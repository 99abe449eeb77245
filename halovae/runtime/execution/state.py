"""What a rank remembers of one clip, from one chunk to the next."""

from halovae.bundle.manifest import Program
from halovae.runtime.execution.banks import Ring, Slots
from halovae.runtime.execution.pool import Pool
from halovae.runtime.planning.plan import RankPlan


class StreamState:
    """It takes its bank from `pool`, and gives it back when it is closed."""

    def __init__(self, plan: RankPlan, pool: Pool) -> None:
        self.plan, self._pool = plan, pool
        block = pool.take(plan.bank_bytes)
        in_place = plan.arrangement.caches == "in-place"
        self.bank = Ring(block, plan.cache_sizes) if in_place else Slots(block, plan.cache_sizes)
        self.chunk_index = 0  # of the next chunk

    @property
    def program_index(self) -> int:
        return self.plan.part.program_index(self.chunk_index)

    @property
    def program(self) -> Program:
        """The program of the next chunk."""
        return self.plan.programs[self.program_index]

    def result_shape(self, lines: int) -> tuple[int, ...]:
        """Returns the (C, T, H, W) that the next chunk makes of `lines` latent lines."""
        sizes = self.plan.geometry.sizes(self.plan.manifest, lines)
        _, channels, rows, columns = self.program.tensors[self.program.output].resolve(sizes)
        return (channels, self.program.output_frames, rows, columns)

    def end_chunk(self) -> None:
        self.chunk_index += 1
        if isinstance(self.bank, Ring):
            self.bank.end_chunk()

    def close(self) -> None:
        block = self.bank.block
        self.bank.block = block.new_empty(0)  # so that closing twice gives nothing back twice
        self._pool.give_back(block)
