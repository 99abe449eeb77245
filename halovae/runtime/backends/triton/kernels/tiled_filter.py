"""The two kernels of a TiledFilter, which are Winograd's transforms in space, and the launches around them.

The Prologue kernel runs first, with the transform along time. Tiles overlap, so the kernel of the input transform would
do that work more than twice. And a pixel norm needs all channels, where that kernel holds only some.

An operand or a product is (points, frames * batch * tiles, channels), so each point is one matrix.
"""

from dataclasses import replace
from functools import cache

import torch
import triton
import triton.language as tl
from msgspec import structs
from torch import Tensor

from halovae._util.quantities import ceil_div
from halovae.bundle.operators import Epilogue, Prologue
from halovae.runtime.backends.triton.graph import TiledFilter
from halovae.runtime.backends.triton.kernels.common import (
    Launch,
    chosen,
    empty,
    on_device,
    run_kernel,
    tile_block,
    weighted_sum,
)
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.epilogue import merge_moments
from halovae.runtime.backends.triton.kernels.prologue import prologue
from halovae.runtime.backends.triton.repeats import most_repeats, one_epilogue_repeat
from halovae.runtime.backends.triton.winograd import INPUT_TRANSFORM, OUTPUT_TRANSFORM, TILE, TILE_POINTS, tile_count

_REGISTERS = 168  # for four frames; a multiprocessor then holds three blocks of 128 threads


def tiled_filter(operator: TiledFilter, launch: Launch) -> None:
    operands = _operands(operator, launch)
    products = []
    for index in range(len(operands)):  # each operand is freed as soon as it is spent
        products.append(torch.bmm(operands.pop(0), launch.inputs[f"filter{index}"].mT))
    _tile_outputs(operator.epilogue, products, launch)


def _operands(operator: TiledFilter, launch: Launch) -> list[Tensor]:
    x, dtype = launch.inputs["x"], launch.inputs["filter0"].dtype
    count, channels, rows, columns = x.shape
    top, left, bottom, right = operator.prologue.margins
    frames, _ = operator.prologue.operands[0]
    operand_count, operand_frames = len(operator.prologue.operands), frames * (count // operator.prologue.frames)
    mixed_shape = (operand_count * operand_frames, channels, top + rows + bottom, left + columns + right)
    mixed = empty(mixed_shape, dtype, x.device, channels_last=True)
    inputs = {name: tensor for name, tensor in launch.inputs.items() if name not in ("bias", "residual")}
    outputs = {"operand0": mixed}
    if "history" in launch.outputs:
        outputs["history"] = launch.outputs["history"]
    prologue(_with_one_operand(operator.prologue), replace(launch, inputs=inputs, outputs=outputs))

    operand_shape = (TILE_POINTS, operand_frames * tile_count(*launch.outputs["y"].shape[2:]), channels)
    operands = [mixed.new_empty(operand_shape) for _ in range(operand_count)]
    _tile_inputs(operator, mixed, operands, launch)
    return operands


@cache
def _with_one_operand(operator: Prologue) -> Prologue:
    """Returns the Prologue whose operand has the first frame of each of these, then the second of each, and so on."""
    frames, _ = operator.operands[0]
    mix = tuple(row for frame in range(frames) for row in operator.mix[frame::frames])
    return structs.replace(operator, operands=((len(mix), 1),), mix=mix)


@triton.jit(do_not_specialize=["rows", "columns", "frames", "tiles_across", "tiles"])
def tile_inputs_kernel(
    x: tl.tensor,  # with its margins: the first frame of each operand, then the second of each, and so on
    operands: tl.tuple,
    rows: tl.int32,  # of `x`
    columns: tl.int32,
    frames: tl.int32,  # of each operand
    tiles_across: tl.int32,
    tiles: tl.int32,  # of one frame
    CHANNELS: tl.constexpr,
    PADS: tl.constexpr,  # the rows and the columns of zeros around `x`
    TILE: tl.constexpr,
    TRANSFORM: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Makes the operands. A program makes all points of some tiles and channels in one frame of one operand.

    The programs that read the same pixels are neighbours in the grid, so all but the first find those in the cache.
    """
    SIDE: tl.constexpr = len(TRANSFORM)
    item, batch = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    block_count = tl.cdiv(tiles, BLOCK_TILES)
    source, block = tl.program_id(0) // block_count, tl.program_id(0) % block_count
    frame, operand = source // len(operands), source % len(operands)
    tile = (block * BLOCK_TILES + tl.arange(0, BLOCK_TILES))[:, None]
    channel = (tl.program_id(2) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS))[None, :]
    valid = (tile < tiles) & (channel < CHANNELS)
    top, left = tile // tiles_across * TILE - PADS[0], tile % tiles_across * TILE - PADS[1]
    corner = x + (((source * batch + item) * rows + top) * columns + left) * CHANNELS + channel
    pixels = _load_tile(corner, top, left, rows, columns, valid, CHANNELS, SIDE)

    # The transform goes along each row, and then along each column.
    along_rows: tl.tuple = ()
    for row in tl.static_range(SIDE):
        for point in tl.static_range(SIDE):
            along_rows += (weighted_sum(pixels[row * SIDE : (row + 1) * SIDE], TRANSFORM, point),)
    target = chosen(operands, operand) + ((frame * batch + item) * tiles + tile) * CHANNELS + channel
    point_step = (frames * batch * tiles).to(tl.int64) * CHANNELS
    for column_point in tl.static_range(SIDE):
        for row_point in tl.static_range(SIDE):
            value = weighted_sum(along_rows[column_point::SIDE], TRANSFORM, row_point)
            pointers = target + (row_point * SIDE + column_point) * point_step
            tl.store(pointers, value.to(pointers.dtype.element_ty), valid)


@triton.jit
def _load_tile(
    corner: tl.tensor,  # points to the tile's first pixel, which may lie outside the frame
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    valid: tl.tensor,
    CHANNELS: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """Returns the tile's pixels row by row. Those outside the frame are zeros."""
    has_column: tl.tuple = ()
    for column in tl.static_range(SIDE):
        has_column += ((left + column >= 0) & (left + column < columns),)
    pixels: tl.tuple = ()
    for row in tl.static_range(SIDE):
        has_row = valid & ((top + row >= 0) & (top + row < rows))
        row_start = corner + row * columns * CHANNELS
        for column in tl.static_range(SIDE):
            pixels += (tl.load(row_start + column * CHANNELS, has_row & has_column[column], 0.0),)
    return pixels


def _tile_inputs(operator: TiledFilter, x: Tensor, operands: list[Tensor], launch: Launch) -> None:
    _, channels, rows, columns = x.shape
    _, _, output_rows, output_columns = launch.outputs["y"].shape
    tiles = tile_count(output_rows, output_columns)
    frames, _ = operator.prologue.operands[0]
    shape = launch.shapes["tile_inputs"]
    block_tiles, block_channels = tile_block(shape, channels, tiles, elements_per_thread=2)
    programs = ceil_div(tiles, block_tiles) * frames * len(operands)
    run_kernel(
        tile_inputs_kernel,
        (programs, len(x) // (frames * len(operands)), ceil_div(channels, block_channels)),
        x.device,
        shape,
        x=x,
        operands=tuple(operands),
        rows=rows,
        columns=columns,
        frames=frames,
        tiles_across=ceil_div(output_columns, TILE),
        tiles=tiles,
        CHANNELS=channels,
        PADS=operator.pads,
        TILE=TILE,
        TRANSFORM=INPUT_TRANSFORM,
        BLOCK_TILES=block_tiles,
        BLOCK_CHANNELS=block_channels,
    )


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
    """Applies the output transforms, in space and along time, and does the Epilogue's work.

    A program makes all pixels of some tiles and channels in all frames of one repeat, so it reads each product once.
    """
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


def _tile_outputs(operator: Epilogue, products: list[Tensor], launch: Launch) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    count, channels, rows, columns = y.shape
    tiles = tile_count(rows, columns)
    repeats = most_repeats(operator)
    mix = one_epilogue_repeat(operator, repeats).mix
    shape = launch.shapes["tile_outputs"]
    elements_per_thread = 2 if len(mix) == 1 else 1
    block_tiles, block_channels = tile_block(shape, channels, tiles, elements_per_thread)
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
        GROUPS=max(operator.groups, 1),
        FRAMES=len(mix),
        TRANSFORM=OUTPUT_TRANSFORM,
        BLOCK_TILES=block_tiles,
        BLOCK_CHANNELS=block_channels,
        ADJACENT=min(elements_per_thread * shape.growth, block_channels),
    )
    if partials is not None:
        merge_moments(launch.outputs["y_moments"], partials, (rows, columns), (TILE, TILE), channels // operator.groups)
