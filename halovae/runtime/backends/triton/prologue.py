"""The Prologue kernel. Each program takes some pixels of the padded frame through all of a chunk's frames.

It loads and normalises those pixels in each frame, and then stores weighted sums of the frames: the operands of the
convolutions, and the history for the next chunk.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Prologue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, clamp, grown_if_interpreted, run_kernel, silu, weighted_sum
from halovae.runtime.backends.triton.copy import dense


@triton.jit
def _padding(line: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tuple:
    """Returns the frame's line to read for a line that may lie in the margin, and whether to read it or use zeros."""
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
    targets: tl.tuple,  # the operands, and then the history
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
    MARGINS: tl.constexpr,  # top, left, bottom, right
    HALO_AXIS: tl.constexpr,  # 2 for rows, 3 for columns, 0 for no halo
    EDGE: tl.constexpr,
    SOURCES: tl.constexpr,  # for each column of MIX: (whether it is in `past` and not in `x`, its frame there)
    MIX: tl.constexpr,
    SLOTS: tl.constexpr,  # for each row of MIX: (its target, its frame there, its tap, the target's count of taps)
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

    # Each pixel comes from the band or from one of the halo's lines. `first_frame` points to it in frame 0 of that
    # tensor, and `frame_pixels` is the distance to the next frame. `after` is 1 in the line that follows the band.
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
            pixel_in_halo = after * MARGINS[0] * columns + source_column
        else:
            in_halo, after, is_read = (column < 0) | (column >= columns), (column >= columns).to(tl.int32), row_is_read
            halo_pixels = rows * (MARGINS[1] + 1)
            pixel_in_halo = source_row * (MARGINS[1] + 1) + after * MARGINS[1]
        if mask is not None:
            is_read &= tl.load(mask + after, in_halo, 1.0) != 0
        source_pixel = tl.where(in_halo, pixel_in_halo, source_row * columns + source_column)
        first_frame = tl.where(in_halo, halo, x) + source_pixel.to(tl.int64) * CHANNELS
        frame_pixels = tl.where(in_halo, halo_pixels, rows * columns)
    is_read = (is_read & (pixel < padded_pixels))[:, None]

    if NORM != "none":
        gain = tl.load(gamma + channel, channel < CHANNELS, 0.0)
    if NORM == "group":
        shift = tl.load(beta + channel, channel < CHANNELS, 0.0)
        group = tl.minimum(channel // (CHANNELS // GROUPS), GROUPS - 1)

    # Load the block of each source frame. Those in `past` were normalised and padded by an earlier chunk.
    frames = ()
    for index in tl.static_range(len(SOURCES)):
        frame = SOURCES[index][1] * batch + item
        if SOURCES[index][0]:
            value = tl.load((past + (frame * padded_pixels + pixel) * WIDTH)[:, None] + channel, written, 0.0)
        else:
            pointers = first_frame + frame * frame_pixels * CHANNELS
            if CHANNELS % 8 == 0:  # the compiler forgets the alignment of a pointer that tl.where has chosen
                pointers = tl.multiple_of(pointers, 16)
            value = tl.load(pointers[:, None] + channel, is_read & (channel < CHANNELS), 0.0).to(tl.float32)
            if NORM == "group":
                mean = tl.load(moments + frame * GROUPS + group)
                variance = tl.load(moments + (FRAMES * batch + frame) * GROUPS + group)
                value = (value - mean) * (gain * tl.rsqrt(variance + EPS)) + shift
            if NORM == "pixel":
                rms = tl.sqrt(tl.sum(value * value, 1) / CHANNELS)
                value = value * (1.0 / tl.maximum(rms, EPS))[:, None] * gain
            if ACTIVATION == "silu":
                value = silu(value)
            if len(CLAMP) > 0:
                value = clamp(value, CLAMP[0], CLAMP[1])
            if ONES > 0:
                value = tl.where(channel < CHANNELS, value, 1.0)
            value = tl.where(is_read, value, 0.0)
        frames += (value,)  # type: ignore[assignment]

    # Store each row of MIX. The taps of a target lie side by side in its channels.
    for slot in tl.static_range(len(SLOTS)):
        target = targets[SLOTS[slot][0]]
        target_row = ((SLOTS[slot][1] * batch + item) * padded_pixels + pixel) * SLOTS[slot][3] + SLOTS[slot][2]
        total = weighted_sum(frames, MIX, slot)
        tl.store((target + target_row * WIDTH)[:, None] + channel, total.to(target.dtype.element_ty), written)


def prologue(operator: Prologue, launch: Launch) -> None:
    inputs = launch.inputs
    targets = tuple(launch.outputs.values())
    x = dense(inputs["x"])
    halo = dense(inputs["halo"]) if "halo" in inputs else None
    past = dense(inputs["past"]) if "past" in inputs else None
    count, channels, rows, columns = x.shape
    batch = count // operator.frames
    _, _, padded_rows, padded_columns = targets[0].shape
    groups = inputs["moments"].shape[2] if "moments" in inputs else 0
    constants = _constants(operator, channels)
    block_pixels = grown_if_interpreted(blocks.rows_per_block(constants["BLOCK_CHANNELS"], len(constants["SOURCES"])))
    run_kernel(
        prologue_kernel,
        (ceil_div(padded_rows * padded_columns, block_pixels), batch),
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
        GROUPS=groups,
        BLOCK_PIXELS=block_pixels,
        **constants,
    )


@cache
def _constants(operator: Prologue, channels: int) -> dict[str, Any]:
    """Returns the kernel's constants that follow from the operator."""
    whole_mix = operator.mix + operator.history  # the rows of the operands, and then those of the history
    past_frames = len(whole_mix[0]) - operator.frames
    used = blocks.used_columns(whole_mix)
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
        "SOURCES": _sources(used.indices, past_frames),
        "MIX": used.mix,
        "SLOTS": _slots(operator),
        "BLOCK_CHANNELS": blocks.next_power_of_two(channels + operator.ones),
    }


def _sources(columns: tuple[int, ...], past_frames: int) -> tuple[tuple[bool, int], ...]:
    """Returns the kernel's SOURCES for these columns of the mix, in which the frames of `past` come first."""
    sources = []
    for column in columns:
        is_past = column < past_frames
        frame = column if is_past else column - past_frames
        sources.append((is_past, frame))
    return tuple(sources)


def _slots(operator: Prologue) -> tuple[tuple[int, int, int, int], ...]:
    """Returns the kernel's SLOTS. The history is one more target after the operands, with a single tap."""
    frames_and_taps = [*operator.operands, (len(operator.history), 1)]
    slots = []
    for target, (frames, taps) in enumerate(frames_and_taps):
        for frame in range(frames):
            for tap in range(taps):
                slots.append((target, frame, tap, taps))
    return tuple(slots)
