"""What a rank remembers of one clip, from one chunk to the next."""

from collections.abc import Callable, Mapping

from torch import Tensor

from halovae.bundle.manifest import Program, TensorSpec
from halovae.errors import MemoryLimitError
from halovae.runtime.execution.banks import Alternating, Ring, Slots
from halovae.runtime.execution.pool import Pool, view
from halovae.runtime.planning.instructions import Buffer, Call, Home, aligned
from halovae.runtime.planning.plan import RankPlan


class StreamState:
    """It takes its bank and its stores from the pools, and gives them back when it is closed."""

    def __init__(self, plan: RankPlan, pools: Mapping[Home, Pool]) -> None:
        self.plan = plan
        self._bank_pool, self._store_pool = (
            pools["host" if plan.arrangement.caches == "host" else "device"],
            pools["device"],
        )
        self.bank = self._empty_bank(self._bank_pool.take(plan.bank_bytes))
        try:
            self._store_block = self._store_pool.take(plan.store_bytes)
        except MemoryLimitError:
            self._bank_pool.give_back(self.bank.block)
            raise
        self.stores = self._lay_out_stores()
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

    def _lay_out_stores(self) -> dict[str, Tensor]:
        plan, stores, offset = self.plan, {}, 0
        for name, spec in plan.store_specs.items():
            buffer = Buffer(spec, spec.resolve(plan.geometry.sizes(plan.manifest, plan.band_lines)))
            stores[name] = view(self._store_block, offset, buffer, channels_last=False)
            offset += aligned(buffer.nbytes)
        return stores

    def stores_so_far(self, program: Program) -> dict[str, Tensor]:
        """Returns the stores up to the end of the next chunk, which runs `program`."""
        steps = self.steps_done + self.plan.part.length(program)
        return {name: store[:steps] for name, store in self.stores.items()}

    def place_delay_line(self, channels_last: Callable[[TensorSpec], bool]) -> None:
        """Gives the caches places before a clip's first chunk, which reads them though it uses none of their values."""
        if not isinstance(self.bank, Ring):
            return  # their places are fixed
        for instruction in self.plan.schedules[0]:
            for buffer in instruction.outputs if isinstance(instruction, Call) else ():
                if buffer.cache is not None:
                    self.bank.write(buffer, channels_last(buffer.spec))
        self.bank.end_chunk()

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
        self.stores.clear()
        self._store_pool.give_back(self._store_block, keep=False)
        self._bank_pool.give_back(self.bank.block)
        # Closing twice must give nothing back twice.
        self._store_block, self.bank.block = self._store_block.new_empty(0), self.bank.block.new_empty(0)
