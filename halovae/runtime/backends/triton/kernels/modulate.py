"""The Modulate kernel. Each program takes some pixels of one frame. The two maps are small, and stay in the cache."""

import triton
import triton.language as tl

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.operators import Modulate
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import (
    REGISTERS_FOR_TWO_BLOCKS,
    Launch,
    grown_if_interpreted,
    run_kernel,
)
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.prologue import by_channel, load_moments


@triton.jit(do_not_specialize=["rows", "columns", "time_rate", "side"])
def modulate_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    gain: tl.tensor,
    shift: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,  # of the maps
    columns: tl.int32,
    time_rate: tl.int32,
    side: tl.int32,
    CHANNELS: tl.constexpr,
    GROUPS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    frame, pixels = tl.program_id(1), rows * side * columns * side
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    valid = (pixel < pixels)[:, None] & (channel < CHANNELS)
    map_row, map_column = pixel // (columns * side * side), pixel // side % columns
    in_x = ((frame.to(tl.int64) * pixels + pixel) * CHANNELS)[:, None] + channel
    in_map = ((((frame // time_rate).to(tl.int64) * rows + map_row) * columns + map_column) * CHANNELS)[
        :, None
    ] + channel

    means = moments + frame * GROUPS
    mean, scale = load_moments(means, means + tl.num_programs(1) * GROUPS, EPS, GROUPS, CHANNELS, BLOCK_CHANNELS)
    factor = tl.load(gamma + channel, channel < CHANNELS, 0.0) * by_channel(scale, BLOCK_CHANNELS)
    value = (tl.load(x + in_x, valid, 0.0).to(tl.float32) - by_channel(mean, BLOCK_CHANNELS)) * factor
    value += tl.load(beta + channel, channel < CHANNELS, 0.0)
    value *= tl.load(gain + in_map, valid, 0.0).to(tl.float32)
    value += tl.load(shift + in_map, valid, 0.0).to(tl.float32)
    tl.store(y + in_x, value.to(y.dtype.element_ty), valid)


def modulate(operator: Modulate, launch: Launch) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    frames, channels, rows, columns = y.shape
    shape, block_channels = launch.shapes["modulate"], next_power_of_two(channels)
    block_pixels = grown_if_interpreted(blocks.rows_per_block(shape, block_channels, tensors=4), rows * columns)
    run_kernel(
        modulate_kernel,
        (ceil_div(rows * columns, block_pixels), frames),
        y.device,
        shape,
        registers=REGISTERS_FOR_TWO_BLOCKS,
        x=dense(inputs["x"]),
        moments=inputs["moments"],
        gamma=inputs["gamma"],
        beta=inputs["beta"],
        gain=dense(inputs["gain"]),
        shift=dense(inputs["shift"]),
        y=y,
        rows=rows // operator.side,
        columns=columns // operator.side,
        time_rate=operator.frames,
        side=operator.side,
        CHANNELS=channels,
        GROUPS=inputs["moments"].shape[2],
        EPS=operator.eps,
        BLOCK_PIXELS=block_pixels,
        BLOCK_CHANNELS=block_channels,
    )
