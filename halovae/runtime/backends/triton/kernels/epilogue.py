"""The Epilogue kernel. Each program makes some pixels in all of a chunk's frames.

If a group norm follows, the program also stores the moments of its block, and a second kernel merges those.
"""

import torch
import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Epilogue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.compounds import EpilogueEdges
from halovae.runtime.backends.triton.kernels.common import weighted_sum
from halovae.runtime.backends.triton.kernels.launching import (
    Launch,
    grown_if_interpreted,
    run_kernel,
)
from halovae.runtime.backends.triton.kernels.moments import merge_moments
from halovae.runtime.backends.triton.kernels.parts import more_parts, part_constants, place_in_products, products_of
from halovae.runtime.backends.triton.kernels.residuals import load_shortcut, residual_arguments
from halovae.runtime.backends.triton.repeats import most_repeats, one_epilogue_repeat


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


def epilogue(operator: Epilogue, launch: Launch) -> None:
    _launch(operator, launch, edge_axis=0)


def epilogue_edges(operator: EpilogueEdges, launch: Launch) -> None:
    band_lines = launch.sizes["h" if operator.axis == 2 else "w"]
    if band_lines < launch.sizes["full"]:  # a band that is the whole frame has no neighbours
        _launch(operator.epilogue, launch, operator.axis)


def _launch(operator: Epilogue, launch: Launch, edge_axis: int) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    products = products_of(operator, launch)
    count, channels, rows, columns = y.shape
    batch = count // len(operator.mix)
    repeats = most_repeats(operator)
    shape = blocks.shape_of("epilogue", launch.tuning)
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
        GROUPS=blocks.epilogue_groups(operator),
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
