"""What a rank remembers of one clip, from one chunk to the next."""

from torch import Tensor

from halovae.bundle.manifest import Program
from halovae.runtime.execution.banks import Alternating, Ring, Slots
from halovae.runtime.execution.pool import Pool
from halovae.runtime.planning.plan import RankPlan


class StreamState:
    """It takes its bank from `pool`, and gives it back when it is closed."""

    def __init__(self, plan: RankPlan, pool: Pool) -> None:
        self.plan, self._pool = plan, pool
        self.bank = self._empty_bank(pool.take(plan.bank_bytes))
        self.chunk_index = 0  # of the next chunk
        self.steps_done = 0  # a long chunk takes several
        self.is_open = True

    def restart(self) -> None:
        """Forgets the clip, so that the same bank can serve another."""
        self.bank = self._empty_bank(self.bank.block)
        self.chunk_index = self.steps_done = 0

    def _empty_bank(self, block: Tensor) -> Ring | Alternating | Slots:
        if self.plan.arrangement.caches == "in-place":
            return Ring(block, self.plan.cache_sizes)
        if self.plan.arrangement.caches == "alternating":
            return Alternating(block, self.plan.cache_sizes)
        return Slots(block, self.plan.cache_sizes)

    def result_shape(self, program: Program, lines: int) -> tuple[int, ...]:
        """Returns the (C, T, H, W) that a program makes of `lines` latent lines."""
        sizes = self.plan.geometry.sizes(self.plan.manifest, lines)
        _, channels, rows, columns = program.tensors[program.output].resolve(sizes)
        return (channels, program.output_frames, rows, columns)

    def end_chunk(self, program: Program) -> None:
        self.chunk_index += 1
        self.steps_done += self.plan.part.length(program)
        if not isinstance(self.bank, Slots):
            self.bank.end_chunk()

    def close(self) -> None:
        self.is_open = False
        block = self.bank.block
        self.bank.block = block.new_empty(0)  # so that closing twice gives nothing back twice
        self._pool.give_back(block)
