"""What one launch asks of a GPU, and the least time that a card can take for that."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks.dry_run import H100_MEMORY, Launch
from benchmarks.ptx_on_cpu import Launcher
from benchmarks.ptx_on_cpu.sampling import sample
from benchmarks.sass import Sass, read_sass

LAUNCH_SECONDS = 2e-6  # for which the device is idle at each launch
_ISSUED_PER_CLOCK = 4  # warp instructions, on each multiprocessor
_SPECIAL_PER_CLOCK = 16 / 32  # likewise: the unit of special functions has 16 lanes


@dataclass(frozen=True)
class Work:
    memory_bytes: float
    flop: float = 0  # on the tensor cores
    l2_bytes: float = 0
    instructions: float = 0  # summed over the warps, as is the next
    special: float = 0
    sass: Sass | None = None


class Card(NamedTuple):
    target: str
    memory: int  # the bytes that a process can allocate
    multiprocessors: int
    clock: float
    l2_rate: float  # bytes a second, as is the next
    memory_rate: float
    flop_rate: float

    def bounds(self, work: Work) -> dict[str, float]:
        """Returns the seconds that each part of the card needs."""
        clocks = self.multiprocessors * self.clock
        return {
            "memory": work.memory_bytes / self.memory_rate,
            "arithmetic": work.flop / self.flop_rate,
            "L2": work.l2_bytes / self.l2_rate,
            "issue": work.instructions / (_ISSUED_PER_CLOCK * clocks),
            "special": work.special / (_SPECIAL_PER_CLOCK * clocks),
        }

    def seconds(self, work: Work) -> float:
        return max(self.bounds(work).values()) + LAUNCH_SECONDS


H100 = Card("sm90", H100_MEMORY, 132, clock=1.7e9, l2_rate=5.5e12, memory_rate=3.0e12, flop_rate=700e12)
RTX_4090 = Card("sm89", 22 * 2**30, 128, clock=2.5e9, l2_rate=5.0e12, memory_rate=0.92e12, flop_rate=165e12)
CARDS = {"h100": H100, "rtx4090": RTX_4090}


def least_work(launch: Launch) -> Work:
    """Returns what follows from the shapes alone: a product's arithmetic, and each tensor's bytes, once."""
    nbytes: float = sum(map(_bytes, _tensors(launch)))
    match launch.name, launch.args:
        case "convolution", (_, weight, *_):
            return Work(nbytes, flop=2 * launch.result.numel() * weight[0].numel())
        case "mm" | "addmm", (*_, weight):
            return Work(nbytes, flop=2 * launch.result.numel() * len(weight))
        case "bmm", (_, matrices):
            return Work(nbytes, flop=2 * launch.result.numel() * matrices.shape[1])
        case "attention", (queries, keys, _):
            return Work(nbytes, flop=4 * queries.numel() * keys.shape[-2])
        case "epilogue_kernel", _ if launch.kwargs["edge_axis"]:  # it touches two lines of each frame
            return Work(nbytes * 2 / launch.kwargs["y"].shape[launch.kwargs["edge_axis"]])
        case "delay_kernel", _:
            return Work(_frames_that_a_delay_moves(**launch.kwargs) * _bytes(launch.kwargs["y"][0]))
    return Work(nbytes)


def _frames_that_a_delay_moves(
    step: Tensor, flush: Tensor, frames: int, rate: int, first: int, last: int, PAST: int, **others: object
) -> int:
    start, end = first - rate * int(step), last - rate * int(flush)
    return 4 * PAST + sum(not start <= frame <= end for frame in range(PAST, frames))


def _tensors(launch: Launch) -> list[Tensor]:
    leaves = pytree.tree_leaves((launch.args, launch.kwargs, launch.result))
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())


def _bytes(x: Tensor) -> int:
    return x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)


class Costs:
    """Adds what the compiled code tells. Launches that are alike are compiled, read and run only once."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._known: dict[Hashable, Work] = {}

    def work(self, launch: Launch) -> Work:
        if launch.kernel is None:
            return least_work(launch)
        target = self.card.target
        tensors = [tensor.shape if tensor.is_meta else tensor.tolist() for tensor in _tensors(launch)]
        key = launch.specialisation(target), launch.grid, str(tensors), least_work(launch)
        if key not in self._known:
            self._known[key] = _compiled_work(launch, target)
        return self._known[key]

    def seconds(self, launch: Launch) -> float:
        return self.card.seconds(self.work(launch))


def _compiled_work(launch: Launch, target: str) -> Work:
    kernel = launch.compiled(target)
    x, y, z, *_ = (*launch.grid, 1, 1)
    arguments = [launch.kwargs[name] for name in launch.kernel.arg_names]
    of_a_block = sample(Launcher(kernel.src, kernel.metadata), (x, y, z), arguments)
    sass = read_sass(kernel)
    of_a_warp, blocks = sass.executed(of_a_block.trips), x * y * z
    return replace(
        least_work(launch),
        l2_bytes=blocks * of_a_block.l2_bytes_per_block,
        instructions=blocks * sass.warps * of_a_warp.instructions,
        special=blocks * sass.warps * of_a_warp.special,
        sass=sass,
    )
