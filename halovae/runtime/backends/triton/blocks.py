"""The size of a block, which is the data that one program of a kernel works on.

A block is some rows (pixels or tokens) of some lanes (channels, padded to a power of two). Its size depends on the
counts of channels and frames, and never on a frame's size, so that a new size needs no new compilation.
"""

from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from halovae._util.quantities import next_power_of_two
from halovae.bundle import operators
from halovae.bundle.operators import Epilogue, Matrix, Operator
from halovae.runtime.backends.triton.graph import TiledFilter
from halovae.runtime.backends.triton.repeats import most_repeats, one_epilogue_repeat
from halovae.runtime.backends.tuning import BlockShape, Tuning

SCORES_AT_ONCE = 2**26  # of each frame, that attention holds in memory
FEWEST_THREADS = 128  # that a BlockShape may have
USUAL_SHAPE = BlockShape()
_OTHER_SHAPES = {
    # On an H200, this is a fifth faster than the usual shape if the kernel takes moments.
    "epilogue": BlockShape(threads=128, growth=2),
    # At the registers that this kernel takes, a multiprocessor holds three blocks of 128 threads, or one of 256.
    "tile_outputs": BlockShape(threads=128),
}
_TUNABLE_KERNELS: dict[type[Operator], tuple[str, ...]] = {
    operators.Prologue: ("prologue",),
    operators.Epilogue: ("epilogue",),
    TiledFilter: ("prologue", "tile_inputs", "tile_outputs"),
    operators.Modulate: ("modulate",),
    operators.Delay: ("delay",),
    operators.AddNorm: ("add_norm",),
    operators.Rotary: ("rotary",),
    operators.Gate: ("gate",),
}


class UsedColumns(NamedTuple):
    indices: tuple[int, ...]  # in the order in which the rows first need them
    mix: Matrix  # with only those columns
    needed: tuple[int, ...]  # for each row, how many of those columns it and the rows before it need


class EpilogueBlock(NamedTuple):
    pixels: int
    groups: int  # padded to a power of two
    group_lanes: int  # the channels of one group, padded likewise


def shapes_for(tuning: Tuning) -> dict[str, BlockShape]:
    """Returns the shape of each kernel's block, by the kernel's name."""
    usual = {kernel: USUAL_SHAPE for kernels in _TUNABLE_KERNELS.values() for kernel in kernels}
    return usual | _OTHER_SHAPES | tuning.blocks


def kernels_of(used: Iterable[Operator | None]) -> list[str]:
    """Returns the names of the kernels that run these operators, and whose blocks can be tuned."""
    kinds = {kind for operator in used for kind in _TUNABLE_KERNELS if isinstance(operator, kind)}
    return sorted({kernel for kind in kinds for kernel in _TUNABLE_KERNELS[kind]})


def elements_per_load(shape: BlockShape) -> int:
    """Returns the elements of a block in which, before its growth, every thread has 16 bytes of a 16-bit type."""
    return shape.threads * 8 * shape.growth


@cache
def rows_per_block(shape: BlockShape, width: int, tensors: int, reduces_rows: bool = False) -> int:
    """Returns how many rows of `width` lanes a block has, if a program holds `tensors` blocks in registers at once.

    A program that `reduces_rows` holds the blocks in float32 until it has each row's sum.
    """
    elements = elements_per_load(shape)
    # Narrow rows take more registers, since each of their elements may need an address of its own.
    if width <= 16 and tensors > 16:
        elements //= 8
    elif width < 8:
        elements //= 2
    elif width > 16 and tensors <= 3 and not reduces_rows:
        elements *= 2
    return max(elements // width, 1)


def used_columns(mix: Matrix) -> UsedColumns:
    """Returns the columns of `mix` that are not all zeros. A kernel does not load what the others would multiply."""
    indices: list[int] = []
    needed = []
    for row in mix:
        indices += [index for index, factor in enumerate(row) if factor != 0 and index not in indices]
        needed.append(len(indices))
    rows = [tuple(row[index] for index in indices) for row in mix]
    return UsedColumns(tuple(indices), tuple(rows), tuple(needed))


@cache
def epilogue_block(shape: BlockShape, operator: Epilogue) -> EpilogueBlock:
    groups = max(operator.groups, 1)  # if it takes no moments, all channels are one group
    block_groups = next_power_of_two(groups)
    group_lanes = next_power_of_two(operator.channels // groups)
    one_repeat = one_epilogue_repeat(operator, most_repeats(operator))
    width, parts = block_groups * group_lanes, len(used_columns(one_repeat.mix).indices)
    if parts > 8 and width > 16:  # twice the elements of so many parts would not fit in a thread's registers
        shape = BlockShape(shape.threads)
    pixels = rows_per_block(shape, width, tensors=parts)
    if operator.channels % 8 != 0 and group_lanes > 16:  # as in a narrow row, each element has an address of its own
        pixels = max(pixels // 2, 1)
    return EpilogueBlock(pixels, block_groups, group_lanes)


@lru_cache(maxsize=1024)
def queries_at_once(keys: int) -> int:
    """Returns how many queries attention takes at a time: a multiple of 8 if possible, which cuBLAS finds aligned."""
    queries = SCORES_AT_ONCE // keys
    return max(queries - queries % 8, 1)
