"""The Epilogue kernel. Each program makes some pixels in all of a chunk's frames.

If a group norm follows, the program also stores the moments of its block, and a second kernel merges those.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Epilogue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, grown_if_interpreted, run_kernel, weighted_sum
from halovae.runtime.backends.triton.copy import dense
from halovae.runtime.backends.triton.moments import merge_moments


@triton.jit(do_not_specialize=["rows", "columns"])
def epilogue_kernel(
    products: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,  # (frames * batch, groups, blocks, 2): a mean, and the sum of squared deviations from it
    rows: tl.int32,  # of `y`
    columns: tl.int32,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    SHUFFLE: tl.constexpr,
    SOURCES: tl.constexpr,  # for each column of MIX: (its product, frame, first channel, the product's channels)
    MIX: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    GROUP_LANES: tl.constexpr,
) -> None:
    GROUP_WIDTH: tl.constexpr = CHANNELS // GROUPS
    block, item, batch = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    pixels = rows * columns
    pixel = block * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    lane = tl.arange(0, BLOCK_GROUPS * GROUP_LANES)[None, :]
    if GROUPS == 1 or GROUP_WIDTH == GROUP_LANES:
        channel, has_channel = lane, lane < CHANNELS
    else:  # each group is padded to a power of two
        channel = lane // GROUP_LANES * GROUP_WIDTH + lane % GROUP_LANES
        has_channel = (lane % GROUP_LANES < GROUP_WIDTH) & (channel < CHANNELS)
    valid = (pixel < pixels)[:, None] & has_channel

    # With SHUFFLE, each pixel of a product holds 2x2 pixels of y, called phases, side by side in its channels. y lacks
    # the outermost lines of that larger frame, hence the + 1.
    if SHUFFLE:
        row, column = pixel // columns + 1, pixel % columns + 1
        source_pixels = (rows // 2 + 1) * (columns // 2 + 1)
        source_pixel = row // 2 * (columns // 2 + 1) + column // 2
        phase_channel = (row % 2 * 2 + column % 2) * CHANNELS
    else:
        source_pixels, source_pixel, phase_channel = pixels, pixel, 0

    parts = ()
    for index in tl.static_range(len(SOURCES)):
        position = (SOURCES[index][1] * batch + item) * source_pixels + source_pixel
        pointers = products[SOURCES[index][0]] + (position * SOURCES[index][3] + SOURCES[index][2] + phase_channel)
        parts += (tl.load(pointers[:, None] + channel, valid, 0.0),)  # type: ignore[assignment]
    if bias is not None:
        bias_value = tl.load(bias + channel, has_channel, 0.0).to(tl.float32)

    for index in tl.static_range(len(MIX)):
        frame = index * batch + item
        in_y = ((frame * pixels + pixel) * CHANNELS)[:, None] + channel
        value = weighted_sum(parts, MIX, index)
        if bias is not None:
            value += bias_value
        if residual is not None:
            value += tl.load(residual + in_y, valid, 0.0).to(tl.float32)
        rounded = value.to(y.dtype.element_ty)
        tl.store(y + in_y, rounded, valid)
        if partials is not None:
            count = tl.minimum(pixels - block * BLOCK_PIXELS, BLOCK_PIXELS) * GROUP_WIDTH
            mean, squares = _block_moments(rounded.to(tl.float32), valid, count, BLOCK_GROUPS, GROUP_LANES)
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
    inputs, y = launch.inputs, launch.outputs["y"]
    products = tuple(dense(inputs[f"product{index}"]) for index in range(len(operator.frames)))
    count, channels, rows, columns = y.shape
    batch = count // len(operator.mix)
    block, constants = _block_and_constants(operator, tuple(product.shape[1] for product in products))
    block_pixels = grown_if_interpreted(block.pixels)
    block_count = ceil_div(rows * columns, block_pixels)
    partials = None
    if operator.groups:
        partials = y.new_empty((count, operator.groups, block_count, 2), dtype=torch.float32)
    run_kernel(
        epilogue_kernel,
        (block_count, batch),
        y.device,
        products,
        inputs.get("bias"),
        dense(inputs["residual"]) if "residual" in inputs else None,
        y,
        partials,
        rows,
        columns,
        BLOCK_PIXELS=block_pixels,
        **constants,
    )
    if partials is not None:
        merge_moments(launch.outputs["moments"], partials, rows * columns, block_pixels, channels // operator.groups)


@cache
def _block_and_constants(operator: Epilogue, widths: tuple[int, ...]) -> tuple[blocks.EpilogueBlock, dict[str, Any]]:
    """Returns the block on a GPU, and the kernel's constants that follow from the operator and its products' widths."""
    block = blocks.epilogue_block(operator)
    used = blocks.used_columns(operator.mix)
    parts = _parts(operator, widths)
    return block, {
        "CHANNELS": operator.channels,
        "GROUPS": blocks.epilogue_groups(operator),
        "SHUFFLE": operator.shuffle,
        "SOURCES": tuple(parts[index] for index in used.indices),
        "MIX": used.mix,
        "BLOCK_GROUPS": block.groups,
        "GROUP_LANES": block.group_lanes,
    }


def _parts(operator: Epilogue, widths: tuple[int, ...]) -> list[tuple[int, int, int, int]]:
    """Returns where the part for each column of the mix lies, in the form of the kernel's SOURCES."""
    part_width = 4 * operator.channels if operator.shuffle else operator.channels
    parts = []
    for product, (frames, width) in enumerate(zip(operator.frames, widths, strict=True)):
        for frame in range(frames):
            for first_channel in range(0, width, part_width):
                parts.append((product, frame, first_channel, width))
    return parts
