"""The memory of requests: the pools that it comes from, each clip's caches, and the streams that are open."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from halovae._util.quantities import format_bytes
from halovae.bundle.manifest import Program, TensorSpec, evaluate
from halovae.errors import AllocationError, MemoryLimitError
from halovae.runtime.planning.instructions import ALIGNMENT, Buffer, CacheKey, Home, RunStage, aligned
from halovae.runtime.planning.plan import PlanRequest, RankPlan


class Pool:
    """Hands out aligned blocks of bytes, and counts them. It keeps the last block given back, for the next request."""

    def __init__(self, device: torch.device, pinned: bool = False) -> None:
        self.device, self.pinned = device, pinned
        self.used_bytes = 0
        self.peak_bytes = 0
        self._idle: Tensor | None = None
        self._lock = threading.RLock()  # an abandoned stream gives its bank back whenever it is collected

    @property
    def held_bytes(self) -> int:
        """What is in use, and the block that is kept for the next request."""
        idle = self._idle
        return self.used_bytes + (0 if idle is None else len(idle))

    def take(self, nbytes: int) -> Tensor:
        if nbytes == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.device)
        with self._lock:
            block, self._idle = self._idle, None
            if block is None or len(block) != nbytes:
                del block  # first, so that the new block can have its memory
                block = self._allocate(nbytes)
            self.used_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.held_bytes)
            return block

    def give_back(self, block: Tensor, keep: bool = True) -> None:
        with self._lock:
            self.used_bytes -= len(block)
            if keep and len(block):
                self._idle = block

    def trim(self) -> None:
        self._idle = None

    def _allocate(self, nbytes: int) -> Tensor:
        try:
            raw = torch.empty(nbytes + ALIGNMENT, dtype=torch.uint8, device=self.device)
        except RuntimeError as error:
            raise AllocationError(
                f"{self.device} cannot supply {format_bytes(nbytes)} more; free some of it, or state a lower `memory`"
            ) from error
        if self.pinned:  # torch's own pinned allocator would round up to a power of two
            status = torch.cuda.cudart().cudaHostRegister(raw.data_ptr(), len(raw), 0)
            if int(status) != 0:
                raise MemoryLimitError(f"cannot pin {format_bytes(nbytes)} of host memory; use more device memory")
            finalizer = weakref.finalize(raw, _unpin, raw.untyped_storage())
            finalizer.atexit = False  # CUDA may be gone by then
        start = aligned(raw.data_ptr()) - raw.data_ptr()
        return raw[start : start + nbytes]


def _unpin(storage: torch.UntypedStorage) -> None:
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


def view(block: Tensor, offset: int, buffer: Buffer, channels_last: bool) -> Tensor:
    """Returns the tensor of a buffer that lies at `offset` in `block`."""
    flat = block[offset : offset + buffer.nbytes].view(getattr(torch, buffer.spec.dtype))
    if channels_last:
        count, channels, rows, columns = buffer.shape
        return flat.view(count, rows, columns, channels).permute(0, 3, 1, 2)
    return flat.view(buffer.shape)


class Slots:
    """A bank in which each cache has a fixed place. Stages work on copies."""

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block = block
        self.offsets: dict[CacheKey, int] = {}
        offset = 0
        for key, size in sizes.items():
            self.offsets[key] = offset
            offset += size

    def past_offsets(self) -> Mapping[CacheKey, int]:
        """Returns where the caches lie that the next chunk reads."""
        return self.offsets


class Alternating:
    """Two banks that stages read and write in place. A chunk reads one and writes the other, and the next swaps them.

    It has the methods of a Ring, at twice the memory. But every second chunk has the same addresses.
    """

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block = block
        half = len(block) // 2
        self._offsets = Slots(block, sizes).offsets
        self._reading, self._writing = half, 0  # where each bank starts

    def read(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return view(self.block, self._reading + self._offsets[buffer.cache], buffer, channels_last)

    def write(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return view(self.block, self._writing + self._offsets[buffer.cache], buffer, channels_last)

    def free(self, key: CacheKey) -> None:
        """A cache keeps its two places."""

    def end_chunk(self) -> None:
        self._reading, self._writing = self._writing, self._reading

    def past_offsets(self) -> Mapping[CacheKey, int]:
        return {key: self._reading + offset for key, offset in self._offsets.items()}


class Ring:
    """A bank that stages read and write in place.

    An engine may not write the buffer that it reads, so each new cache goes to a fresh place, and the old one is freed
    at once. Every chunk renews the caches in the same order, so the oldest is always the next to go. A ring with room
    for one stage's caches to spare therefore does the work of two banks.
    """

    def __init__(self, block: Tensor, sizes: Mapping[CacheKey, int]) -> None:
        self.block, self._sizes = block, sizes
        self._head = 0  # where the newest cache ends
        self._live: dict[int, Tensor] = {}  # by offset, the oldest first
        self._past_offsets: dict[CacheKey, int] = {}  # of the caches that this chunk reads
        self._next_offsets: dict[CacheKey, int] = {}  # of those that it writes

    def read(self, buffer: Buffer, channels_last: bool) -> Tensor:
        assert buffer.cache is not None
        return self._live[self._past_offsets[buffer.cache]]

    def write(self, buffer: Buffer, channels_last: bool) -> Tensor:
        """Returns room for a new cache."""
        assert buffer.cache is not None
        size = self._sizes[buffer.cache]
        wraps = self._head + size > len(self.block)
        start = 0 if wraps else self._head
        oldest = next(iter(self._live), None)
        if oldest is not None:
            overwrites_oldest = start <= oldest < start + size
            jumps_over_oldest = wraps and oldest >= self._head
            if overwrites_oldest or jumps_over_oldest:
                raise RuntimeError(f"the ring of {len(self.block)} bytes has no room for the cache {buffer.cache.name}")
        self._head = start + size
        self._next_offsets[buffer.cache] = start
        self._live[start] = view(self.block, start, buffer, channels_last)
        return self._live[start]

    def free(self, key: CacheKey) -> None:
        """Frees a cache of the previous chunk."""
        del self._live[self._past_offsets.pop(key)]

    def end_chunk(self) -> None:
        self._past_offsets, self._next_offsets = self._next_offsets, {}

    def past_offsets(self) -> Mapping[CacheKey, int]:
        return self._past_offsets


class ClipState:
    """What a rank remembers of one clip, from one chunk to the next.

    It takes its bank and its stores from the pools, and gives them back when it is closed.
    """

    def __init__(self, plan: RankPlan, pools: Mapping[Home, Pool], channels_last: Callable[[TensorSpec], bool]) -> None:
        self.plan, self._channels_last = plan, channels_last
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

    def copy_from(self, source: "ClipState") -> None:
        """Takes over the past of a clip that has the same bands and stages. Its caches may be kept in another way."""
        self.chunk_index, self.steps_done = source.chunk_index, source.steps_done
        if isinstance(self.bank, Ring):
            self.bank = Ring(self.bank.block, self.plan.cache_sizes)
            self._place_caches(self.bank, step=self.steps_done - 1)
        elif isinstance(self.bank, Alternating) and self.chunk_index % 2 == 1:
            self.bank.end_chunk()
        own_offsets, source_offsets = self.bank.past_offsets(), source.bank.past_offsets()
        for key in own_offsets.keys() & source_offsets.keys():  # a ring has only those that have been written
            size = min(self.plan.cache_sizes[key], source.plan.cache_sizes[key])
            cache = source.bank.block.narrow(0, source_offsets[key], size)
            self.bank.block.narrow(0, own_offsets[key], size).copy_(cache)
        for key, frames in source._stores_after(self.steps_done).items():
            self.stores[key][: len(frames)] = frames

    def _empty_bank(self, block: Tensor) -> Ring | Alternating | Slots:
        if self.plan.arrangement.caches == "in-place":
            ring = Ring(block, self.plan.cache_sizes)
            if self.plan.part.delay:  # its first chunk reads the caches, though it uses none of their values
                self._place_caches(ring, step=0)
            return ring
        if self.plan.arrangement.caches == "alternating":
            return Alternating(block, self.plan.cache_sizes)
        return Slots(block, self.plan.cache_sizes)

    def _lay_out_stores(self) -> dict[CacheKey, Tensor]:
        stores, offset = {}, 0
        for key, buffer in self.plan.stores.items():
            stores[key] = view(self._store_block, offset, buffer, channels_last=False)
            offset += aligned(buffer.nbytes)
        return stores

    def stores_so_far(self, program: Program) -> dict[CacheKey, Tensor]:
        """Returns the stores up to the end of the next chunk, which runs `program`."""
        return self._stores_after(self.steps_done + self.plan.part.length(program))

    def _stores_after(self, steps: int) -> dict[CacheKey, Tensor]:
        """Returns the frames that each store holds after so many steps. A step may add several."""
        frames = {key: evaluate(buffer.spec.shape[0], {"t": steps}) for key, buffer in self.plan.stores.items()}
        return {key: store[: max(frames[key], 0)] for key, store in self.stores.items()}

    def _place_caches(self, ring: Ring, step: int) -> None:
        """Gives places in an empty ring to the caches that a step writes, as if it had just run."""
        for instruction in self.plan.schedules[self.plan.index_of(self.plan.part.program(step))]:
            for buffer in instruction.outputs if isinstance(instruction, RunStage) else ():
                if buffer.cache is not None:
                    ring.write(buffer, self._channels_last(buffer.spec))
        ring.end_chunk()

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


class OpenStreams:
    """A stream keeps its bank and its chunk in flight. It takes its turn in the arena and the scratch."""

    def __init__(self) -> None:
        self._states: weakref.WeakSet[ClipState] = weakref.WeakSet()

    def add(self, state: ClipState) -> None:
        self._states.add(state)

    @property
    def plans(self) -> list[RankPlan]:
        """One for each item of each stream."""
        return [state.plan for state in self._states if state.is_open]

    def chunk_bytes(self) -> int:
        return sum(plan.chunk_bytes // plan.request.streams for plan in self.plans)

    def other_weights(self, request: PlanRequest) -> int:
        """Returns the weights that they need and the request does not, whether those are loaded now or not."""
        return max((plan.weight_bytes for plan in self.plans if plan.request.part != request.part), default=0)

    def can_go_on_beside(self, new: RankPlan, budget: int) -> bool:
        """Returns whether each could run a chunk while a new stream is open. `budget` is what the new one was given."""
        for plan in self.plans:
            weights = plan.weight_bytes if plan.request.part == new.request.part else new.weight_bytes
            if new.kept_bytes + weights + plan.activation_bytes + plan.scratch_bytes > budget:
                return False
        return True


class FlatBuffer:
    """Memory that serves one chunk after another, whatever their shapes. Only `reserve` may run out of it."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._values: Tensor | None = None

    def reserve(self, shape: Sequence[int]) -> None:
        elements = math.prod(shape)
        if self._values is None or len(self._values) < elements:
            self.release()  # first, so that the two are never held at once
            self._values = torch.empty(elements, dtype=self._dtype, device=self._device)

    def view(self, shape: Sequence[int]) -> Tensor:
        assert self._values is not None
        return self._values[: math.prod(shape)].view(*shape)

    def release(self) -> None:
        self._values = None
