"""The Epilogue kernel. Each program makes some pixels in all of a chunk's frames.

It mixes parts of the convolutions' products, and adds the bias and the residual. The Prologue kernel reads parts and
residuals by the same functions, when it does an Epilogue's work. If a group norm follows, each program also stores the
moments of its block, and a second kernel merges those.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.quantities import ceil_div
from halovae.bundle.operators import Epilogue, Rearrange
from halovae.runtime.backends.triton import blocks, patterns
from halovae.runtime.backends.triton.graph import EpilogueEdges, ShortcutEpilogue
from halovae.runtime.backends.triton.kernels.common import Launch, grown_if_interpreted, run_kernel, weighted_sum
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.repeats import most_repeats, one_epilogue_repeat

_NO_SHORTCUT: dict[str, Any] = {"SHORTCUT_CHANNELS": 0, "DIGITS": (), "AVERAGED": ()}
_BLOCKS_AT_ONCE = 2048


@triton.jit(do_not_specialize=["rows", "columns", "shortcut_rows", "shortcut_columns", "edge_axis"])
def epilogue_kernel(
    products: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,  # (frames * batch, groups, blocks, 2): a mean, and the sum of squared deviations from it
    rows: tl.int32,  # of `y`
    columns: tl.int32,
    shortcut_rows: tl.int32,
    shortcut_columns: tl.int32,
    edge_axis: tl.int32,  # 2 to make only the first and the last row, 3 for such columns, 0 for all pixels
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    SHUFFLE: tl.constexpr,
    PARTS: tl.constexpr,
    PART_MIX: tl.constexpr,  # a row for each frame of one repeat
    PARTS_NEEDED: tl.constexpr,
    SHORTCUT_CHANNELS: tl.constexpr,  # these three describe `shortcut`
    DIGITS: tl.constexpr,
    AVERAGED: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> None:
    GROUP_WIDTH: tl.constexpr = CHANNELS // GROUPS
    block, item, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    repeat = tl.program_id(2)
    pixels = rows * columns
    index = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    if edge_axis == 2:
        pixel, has_pixel = index // columns * (rows - 1) * columns + index % columns, index < 2 * columns
    elif edge_axis == 3:
        pixel, has_pixel = index // 2 * columns + index % 2 * (columns - 1), index < 2 * rows
    else:
        pixel, has_pixel = index, index < pixels
    lane = tl.arange(0, BLOCK_GROUPS * GROUP_LANES)[None, :]
    if GROUPS == 1 or GROUP_WIDTH == GROUP_LANES:
        channel, has_channel = lane, lane < CHANNELS
    else:  # each group is padded to a power of two
        channel = lane // GROUP_LANES * GROUP_WIDTH + lane % GROUP_LANES
        has_channel = (lane % GROUP_LANES < GROUP_WIDTH) & (channel < CHANNELS)
    valid = has_pixel[:, None] & has_channel
    place = place_in_products(pixel, rows, columns, CHANNELS, SHUFFLE)
    if bias is not None:
        bias_value = tl.load(bias + channel, has_channel, 0.0).to(tl.float32)

    # All loads come before the first store. One that came after it would have to wait for it.
    parts: tl.tuple = ()
    results: tl.tuple = ()
    for row in tl.static_range(len(PART_MIX)):
        parts = more_parts(parts, products, place, repeat, channel, valid, PARTS, PARTS_NEEDED[row])
        value = weighted_sum(parts, PART_MIX, row)
        if bias is not None:
            value += bias_value
        if residual is not None:
            frame = (repeat * len(PART_MIX) + row) * batch + item
            in_y = ((frame * pixels + pixel) * CHANNELS)[:, None] + channel
            value += tl.load(residual + in_y, valid, 0.0).to(tl.float32)
        if shortcut is not None:
            in_item = (repeat * len(PART_MIX) + row, channel, (pixel // columns)[:, None], (pixel % columns)[:, None])
            size = (shortcut_rows, shortcut_columns)
            value += load_shortcut(shortcut, in_item, size, valid, SHORTCUT_CHANNELS, DIGITS, AVERAGED)
        results += (value.to(y.dtype.element_ty),)

    for row in tl.static_range(len(PART_MIX)):
        frame = (repeat * len(PART_MIX) + row) * batch + item
        tl.store(y + ((frame * pixels + pixel) * CHANNELS)[:, None] + channel, results[row], valid)
        if partials is not None:
            count = tl.minimum(pixels - block * BLOCK_PIXELS, BLOCK_PIXELS) * GROUP_WIDTH
            mean, squares = _block_moments(results[row].to(tl.float32), valid, count, BLOCK_GROUPS, GROUP_LANES)
            group = tl.arange(0, BLOCK_GROUPS)
            partial = partials + ((frame * GROUPS + group) * tl.num_programs(0) + block) * 2
            tl.store(partial, mean, group < GROUPS)
            tl.store(partial + 1, squares, group < GROUPS)


@triton.jit
def _block_moments(
    value: tl.tensor, valid: tl.tensor, count: tl.tensor, BLOCK_GROUPS: tl.constexpr, GROUP_LANES: tl.constexpr
) -> tl.tuple:
    """Returns each group's mean over the block, and its sum of squared deviations. E[x^2] - E[x]^2 could cancel."""
    grouped = tl.reshape(tl.where(valid, value, 0.0), (value.shape[0], BLOCK_GROUPS, GROUP_LANES))
    mean = tl.sum(tl.sum(grouped, 2), 0) / count.to(tl.float32)
    deviation = tl.where(tl.reshape(valid, grouped.shape), grouped - mean[None, :, None], 0.0)
    return mean, tl.sum(tl.sum(deviation * deviation, 2), 0)


def epilogue_edges(operator: EpilogueEdges, launch: Launch) -> None:
    band_lines = launch.sizes["h" if operator.axis == 2 else "w"]
    if band_lines < launch.sizes["full"]:  # a band that is the whole frame has no neighbours
        epilogue(operator.epilogue, launch, operator.axis)


def epilogue(operator: Epilogue, launch: Launch, edge_axis: int = 0) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    products = products_of(operator, launch)
    count, channels, rows, columns = y.shape
    batch = count // len(operator.mix)
    repeats = most_repeats(operator)
    shape = launch.shapes["epilogue"]
    block = blocks.epilogue_block(shape, operator)
    pixels_to_make = {0: rows * columns, 2: 2 * columns, 3: 2 * rows}[edge_axis]
    block_pixels = grown_if_interpreted(block.pixels, pixels_to_make)
    block_count = ceil_div(pixels_to_make, block_pixels)
    partials = None
    if operator.groups:
        partials = y.new_empty((count, operator.groups, block_count, 2), dtype=torch.float32)
    run_kernel(
        epilogue_kernel,
        (block_count, batch, repeats),
        y.device,
        shape,
        products=products,
        bias=inputs.get("bias"),
        y=y,
        partials=partials,
        rows=rows,
        columns=columns,
        edge_axis=edge_axis,
        CHANNELS=channels,
        GROUPS=max(operator.groups, 1),
        BLOCK_PIXELS=block_pixels,
        BLOCK_GROUPS=block.groups,
        GROUP_LANES=block.group_lanes,
        **residual_arguments(operator, launch),
        **part_constants(one_epilogue_repeat(operator, repeats), tuple(product.shape[1] for product in products)),
    )
    if partials is not None:
        frame_as_one_row = (1, rows * columns)
        group_width = channels // operator.groups
        merge_moments(launch.outputs["moments"], partials, frame_as_one_row, (1, block_pixels), group_width)


# The parts that an Epilogue mixes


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


# The residual


@triton.jit
def load_shortcut(
    source: tl.tensor,
    place: tl.tuple,  # of a block of the Epilogue's result: its frame in one item, its channels, rows and columns
    size: tl.tuple,  # the source's rows and columns
    valid: tl.tensor,
    CHANNELS: tl.constexpr,  # the source's
    DIGITS: tl.constexpr,  # each is a `patterns.Digit`
    AVERAGED: tl.constexpr,  # as `patterns.averaged_places` gives them
) -> tl.tensor:
    """Reads a ShortcutEpilogue's residual where it lies, by the pattern that would rearrange it."""
    row_step = size[1].to(tl.int64) * CHANNELS
    item_step = size[0] * row_step
    steps = (tl.num_programs(1) * item_step, 1, row_step, CHANNELS)
    pointers = source + tl.program_id(1) * item_step
    for index in tl.static_range(len(DIGITS)):
        digit = place[DIGITS[index][0]]
        if DIGITS[index][1] > 1:
            digit //= DIGITS[index][1]
        if DIGITS[index][2] > 0:
            digit %= DIGITS[index][2]
        pointers += digit * (steps[DIGITS[index][3]] * DIGITS[index][4])

    total = tl.full(valid.shape, 0.0, tl.float32)
    for index in tl.static_range(len(AVERAGED)):
        distance = AVERAGED[index][0] * steps[0] + AVERAGED[index][2] * row_step
        distance += AVERAGED[index][3] * CHANNELS + AVERAGED[index][1]
        total += tl.load(tl.broadcast_to(pointers + distance, valid.shape), valid, 0.0).to(tl.float32)
    return total * (1 / len(AVERAGED))


def residual_arguments(operator: Epilogue | None, launch: Launch) -> dict[str, Any]:
    """Returns the arguments with which a kernel reads a residual. At most one of its two tensors is given."""
    residual = dense(launch.inputs["residual"]) if "residual" in launch.inputs else None
    if residual is None or not isinstance(operator, ShortcutEpilogue):
        return {"residual": residual, "shortcut": None, "shortcut_rows": 0, "shortcut_columns": 0, **_NO_SHORTCUT}
    _, channels, rows, columns = residual.shape
    constants = _shortcut_constants(operator.shortcut, channels)
    return {"residual": None, "shortcut": residual, "shortcut_rows": rows, "shortcut_columns": columns, **constants}


@cache
def _shortcut_constants(pattern: Rearrange, channels: int) -> dict[str, Any]:
    digits = tuple(map(tuple, patterns.digits(pattern)))
    return {"SHORTCUT_CHANNELS": channels, "DIGITS": digits, "AVERAGED": patterns.averaged_places(pattern)}


# The moments of the band


@triton.jit(do_not_specialize=["pairs", "block_count", "rows", "columns", "block_rows", "block_columns", "group_width"])
def moments_kernel(
    partials: tl.tensor,  # (pairs, block_count, 2): a mean, and the sum of squared deviations from it
    moments: tl.tensor,  # (2, pairs): the means, and then the variances
    pairs: tl.int32,  # frames * groups; each pair of a frame and a group has moments of its own
    block_count: tl.int32,
    rows: tl.int32,  # of one frame, which the blocks cover row by row
    columns: tl.int32,
    block_rows: tl.int32,
    block_columns: tl.int32,
    group_width: tl.int32,  # in channels
    PAIRS: tl.constexpr,  # of one program
    LANES: tl.constexpr,
) -> None:
    """Merges the blocks in a fixed order: each lane takes every LANES-th by Chan's formula, and then come the lanes."""
    pair = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    first_block = (partials + pair.to(tl.int64) * block_count * 2)[:, None]
    seen = tl.full((1, LANES), 0.0, tl.float32)  # the pixels that each lane has merged
    mean = tl.full((PAIRS, LANES), 0.0, tl.float32)
    squares = tl.full((PAIRS, LANES), 0.0, tl.float32)
    blocks_across = (columns + block_columns - 1) // block_columns
    done = block_count * 0  # 0, with the type of `block_count`
    while done < block_count:
        block = done + tl.arange(0, LANES)[None, :]
        valid = (pair < pairs)[:, None] & (block < block_count)
        # The pixels of each lane's block. Those at the frame's bottom and right may not be full.
        own_rows = tl.minimum(rows - block // blocks_across * block_rows, block_rows)
        own_columns = tl.minimum(columns - block % blocks_across * block_columns, block_columns)
        added = tl.where(block < block_count, own_rows * own_columns, 0).to(tl.float32)
        share = added / tl.maximum(seen + added, 1.0)
        delta = tl.load(first_block + block * 2, valid, 0.0) - mean
        squares += tl.load(first_block + block * 2 + 1, valid, 0.0) / group_width + delta * delta * seen * share
        mean += delta * share
        seen += added
        done += LANES
    pixels = rows * columns
    band_mean = tl.sum(mean * seen, 1) / pixels
    deviation = mean - band_mean[:, None]
    tl.store(moments + pair, band_mean, pair < pairs)
    tl.store(moments + pairs + pair, tl.sum(squares + seen * deviation * deviation, 1) / pixels, pair < pairs)


def merge_moments(
    moments: Tensor, partials: Tensor, frame: tuple[int, int], block: tuple[int, int], group_width: int
) -> None:
    """Merges the moments of blocks into those of the band. `frame` and `block` are rows and columns."""
    frames, groups, block_count, _ = partials.shape
    pairs_per_program = grown_if_interpreted(1, frames * groups)
    run_kernel(
        moments_kernel,
        (ceil_div(frames * groups, pairs_per_program),),
        moments.device,
        partials=partials,
        moments=moments,
        pairs=frames * groups,
        block_count=block_count,
        rows=frame[0],
        columns=frame[1],
        block_rows=block[0],
        block_columns=block[1],
        group_width=group_width,
        PAIRS=pairs_per_program,
        LANES=_BLOCKS_AT_ONCE,
    )
