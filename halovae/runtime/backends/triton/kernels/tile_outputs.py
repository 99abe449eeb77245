"""The kernel that ends a TiledFilter: Winograd's output transforms, in space and along time, and the Epilogue's work.

A product is (points, frames * batch * tiles, channels). A program makes all pixels of some tiles and channels, in all
frames of one repeat, so it reads each of its products once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Epilogue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import chosen, weighted_sum
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.launching import Launch, run_kernel, tiles_per_block
from halovae.runtime.backends.triton.kernels.moments import merge_moments
from halovae.runtime.backends.triton.kernels.tables import on_device
from halovae.runtime.backends.triton.repeats import most_repeats, one_epilogue_repeat
from halovae.runtime.backends.triton.tile_weights import OUTPUT_TRANSFORM, TILE, tile_count

_REGISTERS = 168  # for four frames; a multiprocessor then holds three blocks of 128 threads


@triton.jit(do_not_specialize=["rows", "columns", "repeats", "parts"])
def tile_outputs_kernel(
    products: tl.tuple,
    scales: tl.tuple,  # by which each product is too small
    mix: tl.tensor,  # (FRAMES, parts): the Epilogue's, for one repeat
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,  # (frames * batch, groups, tiles, 2): a mean, and the sum of squared deviations from it
    rows: tl.int32,  # of `y`
    columns: tl.int32,
    repeats: tl.int32,
    parts: tl.int32,  # the frames of all products in one repeat
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    FRAMES: tl.constexpr,  # of `y` in one repeat
    TRANSFORM: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    ADJACENT: tl.constexpr,  # the channels of one thread
) -> None:
    TILE: tl.constexpr = len(TRANSFORM)
    GROUP_WIDTH: tl.constexpr = CHANNELS // GROUPS
    item, batch = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    repeat, block = tl.program_id(0) % repeats, tl.program_id(0) // repeats
    tiles_across = (columns + TILE - 1) // TILE
    tiles = (rows + TILE - 1) // TILE * tiles_across
    # A block has the axes (frames, tiles, channels), and each thread is to hold all frames. If the compiler knew how
    # many channels are adjacent, it would give a thread more of those instead.
    index = tl.arange(0, FRAMES)[:, None, None]
    tile = (block * BLOCK_TILES + tl.arange(0, BLOCK_TILES))[None, :, None]
    channel = tl.max_contiguous(tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS), ADJACENT)
    channel = channel[None, None, :]
    valid = (tile < tiles) & (channel < CHANNELS)
    frames_per_product = parts // len(products)
    point_step = (repeats * frames_per_product * batch * tiles).to(tl.int64) * CHANNELS
    frame = (repeat * FRAMES + index) * batch + item
    top, left = tile // tiles_across * TILE, tile % tiles_across * TILE
    corner = ((frame * rows + top) * columns + left) * CHANNELS + channel

    # Each of a tile's pixels has a total. It starts as the residual, since a load after a store would wait for that.
    masks: tl.tuple = ()
    totals: tl.tuple = ()
    for pixel in tl.static_range(TILE * TILE):
        in_frame = valid & ((top + pixel // TILE < rows) & (left + pixel % TILE < columns))
        masks += (in_frame,)
        total = tl.full(corner.shape, 0.0, tl.float32)
        if residual is not None:
            in_row = residual + corner + pixel // TILE * columns * CHANNELS
            total = tl.load(in_row + pixel % TILE * CHANNELS, in_frame, 0.0).to(tl.float32)
        totals += (total,)

    part = parts * 0  # 0, with the type of `parts`
    while part < parts:
        product = part // frames_per_product
        product_frame = (repeat * frames_per_product + part % frames_per_product) * batch + item
        first_point = chosen(products, product) + (product_frame * tiles + tile) * CHANNELS + channel
        pixels = _tile_pixels(first_point, point_step, valid, TRANSFORM)
        totals = _add_to_frames(totals, pixels, mix + part, parts, tl.load(chosen(scales, product)))
        part += 1

    if bias is not None:
        bias_value = tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
    values: tl.tuple = ()
    for pixel in tl.static_range(TILE * TILE):
        value = totals[pixel]
        if bias is not None:
            value += bias_value
        rounded = value.to(y.dtype.element_ty)
        in_row = y + corner + pixel // TILE * columns * CHANNELS
        tl.store(in_row + pixel % TILE * CHANNELS, rounded, masks[pixel])
        values += (rounded.to(tl.float32),)
    if partials is not None:
        count = tl.maximum(tl.minimum(rows - top, TILE), 1) * tl.minimum(columns - left, TILE) * GROUP_WIDTH
        mean, squares = _tile_moments(values, masks, count, GROUP_WIDTH)
        group = tl.program_id(2) * mean.shape[2] + tl.arange(0, mean.shape[2])[None, None, :]
        partial = partials + ((frame * GROUPS + group) * tiles + tile) * 2
        tl.store(partial, mean, (tile < tiles) & (group < GROUPS))
        tl.store(partial + 1, squares, (tile < tiles) & (group < GROUPS))


@triton.jit
def _tile_pixels(first_point: tl.tensor, point_step: tl.tensor, valid: tl.tensor, TRANSFORM: tl.constexpr) -> tl.tuple:
    """Returns a tile's pixels row by row. It transforms the points along each row, and then along each column."""
    TILE: tl.constexpr = len(TRANSFORM)
    SIDE: tl.constexpr = len(TRANSFORM[0])
    along_rows: tl.tuple = ()
    for row_point in tl.static_range(SIDE):
        points: tl.tuple = ()
        for column_point in tl.static_range(SIDE):
            pointers = first_point + (row_point * SIDE + column_point) * point_step
            points += (tl.load(pointers, valid, 0.0).to(tl.float32),)
        for column in tl.static_range(TILE):
            along_rows += (weighted_sum(points, TRANSFORM, column),)
    pixels: tl.tuple = ()
    for row in tl.static_range(TILE):
        for column in tl.static_range(TILE):
            pixels += (weighted_sum(along_rows[column::TILE], TRANSFORM, row),)
    return pixels


@triton.jit
def _add_to_frames(
    totals: tl.tuple, pixels: tl.tuple, weights: tl.tensor, weight_step: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """Returns `totals` with `pixels` added to each frame, by that frame's weight."""
    FRAMES: tl.constexpr = totals[0].shape[0]
    by_frame = tl.full((FRAMES, 1, 1), 0.0, tl.float32)
    for frame in tl.static_range(FRAMES):  # a load of all at once would be spread over the threads
        is_this_frame = tl.arange(0, FRAMES)[:, None, None] == frame
        by_frame = tl.where(is_this_frame, tl.load(weights + frame * weight_step) * scale, by_frame)
    sums: tl.tuple = ()
    for pixel in tl.static_range(len(pixels)):
        sums += (totals[pixel] + by_frame * pixels[pixel],)
    return sums


@triton.jit
def _tile_moments(values: tl.tuple, masks: tl.tuple, count: tl.tensor, GROUP_WIDTH: tl.constexpr) -> tl.tuple:
    """Returns each group's mean over each tile, and its sum of squared deviations."""
    FRAMES: tl.constexpr = values[0].shape[0]
    TILES: tl.constexpr = values[0].shape[1]
    GROUPS: tl.constexpr = values[0].shape[2] // GROUP_WIDTH
    total = tl.full(values[0].shape, 0.0, tl.float32)
    for pixel in tl.static_range(len(values)):
        total += tl.where(masks[pixel], values[pixel], 0.0)
    mean = tl.sum(tl.reshape(total, (FRAMES, TILES, GROUPS, GROUP_WIDTH)), 3) / count.to(tl.float32)
    repeated = tl.broadcast_to(mean[:, :, :, None], (FRAMES, TILES, GROUPS, GROUP_WIDTH))
    of_channel = tl.reshape(repeated, values[0].shape)
    squares = tl.full(values[0].shape, 0.0, tl.float32)
    for pixel in tl.static_range(len(values)):
        deviation = tl.where(masks[pixel], values[pixel] - of_channel, 0.0)
        squares += deviation * deviation
    return mean, tl.sum(tl.reshape(squares, (FRAMES, TILES, GROUPS, GROUP_WIDTH)), 3)


def tile_outputs(operator: Epilogue, products: list[Tensor], launch: Launch) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    count, channels, rows, columns = y.shape
    tiles = tile_count(rows, columns)
    repeats = most_repeats(operator)
    mix = one_epilogue_repeat(operator, repeats).mix
    shape = blocks.shape_of("tile_outputs", launch.tuning)
    elements_per_thread = 2 if len(mix) == 1 else 1
    block_tiles, block_channels = blocks.tile_block(shape, channels, elements_per_thread)
    block_tiles = tiles_per_block(block_tiles, tiles)
    partials = None
    if operator.groups:
        partials = y.new_empty((count, operator.groups, tiles, 2), dtype=torch.float32)
    run_kernel(
        tile_outputs_kernel,
        (ceil_div(tiles, block_tiles) * repeats, count // len(operator.mix), ceil_div(channels, block_channels)),
        y.device,
        shape,
        registers=_REGISTERS if len(mix) == 4 else None,
        products=tuple(products),
        scales=tuple(inputs[f"scale{index}"] for index in range(len(products))),
        mix=on_device(mix, torch.float32, y.device),
        bias=inputs.get("bias"),
        residual=dense(inputs["residual"]) if "residual" in inputs else None,
        y=y,
        partials=partials,
        rows=rows,
        columns=columns,
        repeats=repeats,
        parts=len(mix[0]),
        CHANNELS=channels,
        GROUPS=blocks.epilogue_groups(operator),
        FRAMES=len(mix),
        TRANSFORM=OUTPUT_TRANSFORM,
        BLOCK_TILES=block_tiles,
        BLOCK_CHANNELS=block_channels,
        ADJACENT=min(elements_per_thread * shape.growth, block_channels),
    )
    if partials is not None:
        merge_moments(launch.outputs["y_moments"], partials, (rows, columns), (TILE, TILE), channels // operator.groups)
