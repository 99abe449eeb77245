"""The kernel that makes the operands of a TiledFilter: Winograd's input transform in space.

An operand is (points, frames * batch * tiles, channels), so each point is one matrix. A program makes all points of
some tiles and channels in one frame of one operand. The programs that read the same pixels are neighbours in the grid,
so all but the first find those in the cache.
"""

import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.compounds import TiledFilter
from halovae.runtime.backends.triton.kernels.common import chosen, weighted_sum
from halovae.runtime.backends.triton.kernels.launching import Launch, run_kernel, tiles_per_block
from halovae.runtime.backends.triton.tile_weights import INPUT_TRANSFORM, TILE, TILE_INPUT, tile_count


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


def tile_inputs(operator: TiledFilter, x: Tensor, operands: list[Tensor], launch: Launch) -> None:
    _, channels, rows, columns = x.shape
    pad_rows, pad_columns = operator.pads
    output_rows = rows + 2 * pad_rows - (TILE_INPUT - TILE)
    output_columns = columns + 2 * pad_columns - (TILE_INPUT - TILE)
    tiles = tile_count(output_rows, output_columns)
    frames, _ = operator.prologue.operands[0]
    shape = blocks.shape_of("tile_inputs", launch.tuning)
    block_tiles, block_channels = blocks.tile_block(shape, channels, elements_per_thread=2)
    block_tiles = tiles_per_block(block_tiles, tiles)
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
