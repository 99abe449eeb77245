"""Reads the parts that an Epilogue mixes from its products. Three launches share this."""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halovae.bundle.operators import Epilogue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.launching import Launch


@triton.jit
def place_in_products(
    pixel: tl.tensor, rows: tl.tensor, columns: tl.tensor, CHANNELS: tl.constexpr, SHUFFLE: tl.constexpr
) -> tl.tuple:
    """Returns where a pixel of the result lies in a part: the part's pixels, which of them, and its first channel.

    With SHUFFLE, each pixel of a part holds 2x2 pixels of the result, called phases, side by side in its channels. The
    result lacks the outermost lines of that larger frame, hence the + 1.
    """
    if SHUFFLE:
        row, column = pixel // columns + 1, pixel % columns + 1
        part_pixels = (rows // 2 + 1) * (columns // 2 + 1)
        part_pixel = row // 2 * (columns // 2 + 1) + column // 2
        phase = row % 2 * 2 + column % 2
    else:
        part_pixels, part_pixel, phase = rows * columns, pixel, pixel * 0
    return part_pixels, part_pixel, phase * CHANNELS


@triton.jit
def more_parts(
    parts: tl.tuple,  # those that are loaded already
    products: tl.tuple,
    place: tl.tuple,  # from `place_in_products`
    repeat: tl.tensor,
    channel: tl.tensor,
    valid: tl.tensor,
    PARTS: tl.constexpr,  # for each: (its product, its frame, the product's frames, first channel, product's channels)
    COUNT: tl.constexpr,
) -> tl.tuple:
    """Returns the blocks of the first COUNT parts of a repeat. Loading each only when it is needed saves registers."""
    item, batch = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    part_pixels, part_pixel, phase_channel = place
    for index in tl.static_range(len(parts), COUNT):
        frame = (repeat * PARTS[index][2] + PARTS[index][1]) * batch + item
        offset = (frame * part_pixels + part_pixel) * PARTS[index][4] + PARTS[index][3] + phase_channel
        # With the channel added to each product's pointer instead, the compiler would keep all of those in registers.
        parts += (tl.load(products[PARTS[index][0]] + (offset[:, None] + channel), valid, 0.0),)
    return parts


def products_of(operator: Epilogue, launch: Launch) -> tuple[Tensor, ...]:
    return tuple(dense(launch.inputs[f"product{index}"]) for index in range(len(operator.frames)))


@cache
def part_constants(one_repeat: Epilogue, widths: tuple[int, ...]) -> dict[str, Any]:
    """Returns the constants with which a kernel mixes products that have these many channels."""
    part_width = 4 * one_repeat.channels if one_repeat.shuffle else one_repeat.channels
    parts = []  # one for each column of the mix
    for product, (frames, width) in enumerate(zip(one_repeat.frames, widths, strict=True)):
        for frame in range(frames):
            for first_channel in range(0, width, part_width):
                parts.append((product, frame, frames, first_channel, width))
    used = blocks.used_columns(one_repeat.mix)
    return {
        "SHUFFLE": one_repeat.shuffle,
        "PARTS": tuple(parts[index] for index in used.indices),
        "PART_MIX": used.mix,
        "PARTS_NEEDED": used.needed,
    }
