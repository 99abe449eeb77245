"""Prologue in one pass. A program takes some pixels of the padded frame through all of the chunk's frames."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Prologue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, clamp, grown, silu, start, weighted_sum
from halovae.runtime.backends.triton.copy import dense


@triton.jit
def _padding(line: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tuple:
    """The line of the frame that a line of the padded frame repeats, and whether it repeats any."""
    nearest = tl.minimum(tl.maximum(line, 0), length - 1)
    if EDGE == "reflect":
        nearest = 2 * nearest - line
    return nearest, (nearest == line) | (EDGE != "zeros")


@triton.jit(do_not_specialize=["rows", "columns"])
def prologue_kernel(
    x: tl.tensor,
    moments: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    halo: tl.tensor,
    mask: tl.tensor,
    past: tl.tensor,
    targets: tl.tuple,
    rows: tl.int32,  # of `x`
    columns: tl.int32,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
    NORM: tl.constexpr,
    GROUPS: tl.constexpr,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    ONES: tl.constexpr,
    MARGINS: tl.constexpr,
    HALO_AXIS: tl.constexpr,
    EDGE: tl.constexpr,
    SOURCES: tl.constexpr,  # for each column of MIX: whether it is of the past, and its frame
    MIX: tl.constexpr,
    SLOTS: tl.constexpr,  # for each row of MIX: its target, frame and tap, and the target's taps
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = CHANNELS + ONES
    item, batch = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    padded_columns = columns + (MARGINS[1] + MARGINS[3])
    padded_pixels = (rows + (MARGINS[0] + MARGINS[2])) * padded_columns
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    channel = tl.arange(0, BLOCK_CHANNELS)[None, :]
    written = (pixel < padded_pixels)[:, None] & (channel < WIDTH)

    # Where each pixel comes from: the band, or one of the halo's lines.
    row, column = pixel // padded_columns - MARGINS[0], pixel % padded_columns - MARGINS[1]
    source_row, row_is_read = _padding(row, rows, EDGE)
    source_column, column_is_read = _padding(column, columns, EDGE)
    if HALO_AXIS == 0:
        is_read = row_is_read & column_is_read
        first_frame = x + (source_row * columns + source_column).to(tl.int64) * CHANNELS
        frame_pixels = rows * columns + pixel * 0
    else:
        if HALO_AXIS == 2:
            in_halo, after, is_read = (row < 0) | (row >= rows), (row >= rows).to(tl.int32), column_is_read
            halo_pixels = (MARGINS[0] + 1) * columns
            in_halo_at = after * MARGINS[0] * columns + source_column
        else:
            in_halo, after, is_read = (column < 0) | (column >= columns), (column >= columns).to(tl.int32), row_is_read
            halo_pixels = rows * (MARGINS[1] + 1)
            in_halo_at = source_row * (MARGINS[1] + 1) + after * MARGINS[1]
        if mask is not None:
            is_read &= tl.load(mask + after, in_halo, 1.0) != 0
        at = tl.where(in_halo, in_halo_at, source_row * columns + source_column)
        first_frame = tl.where(in_halo, halo, x) + at.to(tl.int64) * CHANNELS
        frame_pixels = tl.where(in_halo, halo_pixels, rows * columns)
    is_read = (is_read & (pixel < padded_pixels))[:, None]

    if NORM != "none":
        gain = tl.load(gamma + channel, channel < CHANNELS, 0.0)
    if NORM == "group":
        offset = tl.load(beta + channel, channel < CHANNELS, 0.0)
        group = tl.minimum(channel // (CHANNELS // GROUPS), GROUPS - 1)

    frames = ()
    for index in tl.static_range(len(SOURCES)):
        frame = SOURCES[index][1] * batch + item
        if SOURCES[index][0]:
            value = tl.load((past + (frame * padded_pixels + pixel) * WIDTH)[:, None] + channel, written, 0.0)
        else:
            pixels = first_frame + frame * frame_pixels * CHANNELS
            if CHANNELS % 8 == 0:  # the compiler loses sight of this where a pointer is chosen between two
                pixels = tl.multiple_of(pixels, 16)
            value = tl.load(pixels[:, None] + channel, is_read & (channel < CHANNELS), 0.0).to(tl.float32)
            if NORM == "group":
                mean = tl.load(moments + frame * GROUPS + group)
                variance = tl.load(moments + (FRAMES * batch + frame) * GROUPS + group)
                value = (value - mean) * (gain * tl.rsqrt(variance + EPS)) + offset
            if NORM == "pixel":
                size = tl.sqrt(tl.sum(value * value, 1) / CHANNELS)
                value = value * (1.0 / tl.maximum(size, EPS))[:, None] * gain
            if ACTIVATION == "silu":
                value = silu(value)
            if len(CLAMP) > 0:
                value = clamp(value, CLAMP[0], CLAMP[1])
            if ONES > 0:
                value = tl.where(channel < CHANNELS, value, 1.0)
            value = tl.where(is_read, value, 0.0)
        frames += (value,)  # type: ignore[assignment]

    for slot in tl.static_range(len(SLOTS)):
        target = targets[SLOTS[slot][0]]
        at_pixel = ((SLOTS[slot][1] * batch + item) * padded_pixels + pixel) * SLOTS[slot][3] + SLOTS[slot][2]
        total = weighted_sum(frames, MIX, slot)
        tl.store((target + at_pixel * WIDTH)[:, None] + channel, total.to(target.dtype.element_ty), written)


def prologue(operator: Prologue, launch: Launch) -> None:
    inputs, targets = launch.inputs, tuple(launch.outputs.values())
    x, halo, past = (dense(inputs[name]) if name in inputs else None for name in ("x", "halo", "past"))
    count, channels, rows, columns = inputs["x"].shape
    constants = _constants(operator, channels)
    block_pixels = grown(blocks.rows_per_block(constants["BLOCK_CHANNELS"], len(constants["SOURCES"])))
    padded_pixels = targets[0].shape[2] * targets[0].shape[3]
    start(
        prologue_kernel,
        (ceil_div(padded_pixels, block_pixels), count // operator.frames),
        targets[0].device,
        x,
        inputs.get("moments"),
        inputs.get("gamma"),
        inputs.get("beta"),
        halo,
        inputs.get("mask"),
        past,
        targets,
        rows,
        columns,
        GROUPS=inputs["moments"].shape[2] if "moments" in inputs else 0,
        BLOCK_PIXELS=block_pixels,
        **constants,
    )


@cache
def _constants(operator: Prologue, channels: int) -> dict[str, Any]:
    whole_mix = operator.mix + operator.history
    past_frames = len(whole_mix[0]) - operator.frames
    used, mix = blocks.used_columns(whole_mix)
    targets = [*operator.operands, (len(operator.history), 1)]
    return {
        "CHANNELS": channels,
        "FRAMES": operator.frames,
        "NORM": operator.norm,
        "EPS": operator.eps,
        "ACTIVATION": operator.activation,
        "CLAMP": operator.clamp,
        "ONES": operator.ones,
        "MARGINS": operator.margins,
        "HALO_AXIS": operator.halo_axis,
        "EDGE": operator.edge,
        "SOURCES": tuple((True, i) if i < past_frames else (False, i - past_frames) for i in used),
        "MIX": mix,
        "SLOTS": tuple(
            (target, frame, tap, taps)
            for target, (frames, taps) in enumerate(targets)
            for frame in range(frames)
            for tap in range(taps)
        ),
        "BLOCK_CHANNELS": blocks.power_of_two(channels + operator.ones),
    }
