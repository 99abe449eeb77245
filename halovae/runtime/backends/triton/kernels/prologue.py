"""The Prologue kernel. Each program takes some pixels of the padded frame through all of a chunk's frames.

It loads and normalises those pixels in each frame, and then stores weighted sums of the frames: the operands of the
convolutions, and the history for the next chunk. Given the products of the Epilogue before it, the kernel does that
Epilogue's work too, in place of loading the band.
"""

from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.operators import PIXEL_NORMS, Epilogue, Prologue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import EpilogueAndPrologue
from halovae.runtime.backends.triton.kernels.common import (
    REGISTERS_FOR_TWO_BLOCKS,
    Launch,
    activated,
    clamp,
    either,
    grown_if_interpreted,
    run_kernel,
    weighted_sum,
)
from halovae.runtime.backends.triton.kernels.copy import dense
from halovae.runtime.backends.triton.kernels.epilogue import (
    load_shortcut,
    more_parts,
    part_constants,
    place_in_products,
    products_of,
    residual_arguments,
)
from halovae.runtime.backends.triton.repeats import (
    most_repeats,
    one_epilogue_repeat,
    one_prologue_repeat,
    past_frames,
    with_leading_frames_as_past,
)

_NO_EPILOGUE: dict[str, Any] = {"SHUFFLE": False, "PARTS": (), "PART_MIX": (), "PARTS_NEEDED": ()}
_SIZES = ["rows", "columns", "repeats", "shortcut_rows", "shortcut_columns"]
_SIZES += ["halo_frame_step", "halo_line_step", "halo_pixel_step"]


@triton.jit(do_not_specialize=_SIZES)
def prologue_kernel(
    x: tl.tensor,  # with `products` it is an output, and may be None
    moments: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    slopes: tl.tensor,
    halo: tl.tensor,
    mask: tl.tensor,
    past: tl.tensor,
    targets: tl.tuple,  # the operands, and then the history
    products: tl.tuple,  # these four are the Epilogue's inputs, if the kernel does its work
    bias: tl.tensor,
    residual: tl.tensor,
    shortcut: tl.tensor,
    rows: tl.int32,  # of `x`
    columns: tl.int32,
    repeats: tl.int32,  # the constants describe one of them
    shortcut_rows: tl.int32,
    shortcut_columns: tl.int32,
    halo_frame_step: tl.int64,  # the halo's strides, since its two lines may lie in two messages
    halo_line_step: tl.int64,
    halo_pixel_step: tl.int64,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
    PAST: tl.constexpr,  # the frames of `past`; if that is None, as many at the start of `x` stand in for them
    NORM: tl.constexpr,
    GROUPS: tl.constexpr,
    EPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    CLAMP: tl.constexpr,
    ONES: tl.constexpr,
    MARGINS: tl.constexpr,  # top, left, bottom, right
    HALO_AXIS: tl.constexpr,  # 2 for rows, 3 for columns, 0 for no halo
    EDGE: tl.constexpr,
    USED: tl.constexpr,  # for each column of MIX, whether its frame is needed
    MIX: tl.constexpr,
    SLOTS: tl.constexpr,  # for each row of MIX: (target, frame, the target's frames, tap, the target's taps)
    SHUFFLE: tl.constexpr,  # these four are the Epilogue's
    PARTS: tl.constexpr,
    PART_MIX: tl.constexpr,
    PARTS_NEEDED: tl.constexpr,
    SHORTCUT_CHANNELS: tl.constexpr,  # these three describe `shortcut`
    DIGITS: tl.constexpr,
    AVERAGED: tl.constexpr,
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

    # Each pixel comes from the band or from one of the halo's lines, or is zero. `after` is 1 in the lines that follow
    # the band.
    row, column = pixel // padded_columns - MARGINS[0], pixel % padded_columns - MARGINS[1]
    source_row, row_is_read = _padding(row, rows, EDGE)
    source_column, column_is_read = _padding(column, columns, EDGE)
    source_pixel = source_row * columns + source_column
    if HALO_AXIS == 0:
        in_halo, is_read = pixel < 0, row_is_read & column_is_read
    else:
        if HALO_AXIS == 2:
            in_halo, after, is_read = (row < 0) | (row >= rows), (row >= rows).to(tl.int32), column_is_read
            halo_pixel = halo + (row + MARGINS[0] - after * rows) * halo_line_step + source_column * halo_pixel_step
        else:
            in_halo, after, is_read = (column < 0) | (column >= columns), (column >= columns).to(tl.int32), row_is_read
            halo_pixel = halo + (column + MARGINS[1] - after * columns) * halo_line_step + source_row * halo_pixel_step
        if mask is not None:
            is_read &= tl.load(mask + after, in_halo, 1.0) != 0
    is_read = (is_read & (pixel < padded_pixels))[:, None]
    from_band = is_read & ~in_halo[:, None] & (channel < CHANNELS)

    if gamma is not None:
        gain = tl.load(gamma + channel, channel < CHANNELS, 0.0)
    if beta is not None:
        shift = tl.load(beta + channel, channel < CHANNELS, 0.0)
    slope = SLOPE if slopes is None else tl.load(slopes + channel, channel < CHANNELS, 0.0)
    if len(PARTS) > 0:
        place = place_in_products(source_pixel, rows, columns, CHANNELS, SHUFFLE)
        is_own_pixel = ((row == source_row) & (column == source_column))[:, None]  # and not a copy in the margin

    # The frames before a repeat's own. They were normalised and padded by an earlier chunk or repeat.
    earlier: tl.tuple = ()
    for past_frame in tl.static_range(PAST):
        if past is None:
            earlier += (tl.full(written.shape, 0.0, tl.float32),)
        else:
            in_past = ((past_frame * batch + item) * padded_pixels + pixel) * WIDTH
            earlier += (_load_if(USED[past_frame], (past + in_past)[:, None] + channel, written),)

    # Repeats below 0 only normalise the leading frames of `x`, and store nothing.
    LEADING: tl.constexpr = PAST if past is None else 0
    repeat = repeats * 0 - (LEADING + FRAMES - 1) // FRAMES  # with the type of `repeats`
    while repeat < repeats:
        # A repeat's loads all come first. One that came after a store or a barrier would have to wait for it.
        parts: tl.tuple = ()
        loaded: tl.tuple = ()
        statistics: tl.tuple = ()
        if bias is not None:  # each repeat loads it anew, so that it takes no registers for the rest
            bias_value = tl.load(bias + channel, channel < CHANNELS, 0.0).to(tl.float32)
        for index in tl.static_range(FRAMES):
            frame = tl.maximum(LEADING + repeat * FRAMES + index, 0) * batch + item
            in_band = (frame * rows * columns + source_pixel) * CHANNELS
            in_line = None if HALO_AXIS == 0 else (halo_pixel, frame * halo_frame_step)
            if len(PARTS) == 0:
                band = x if USED[PAST + index] else None
                value = _load_pixels(band, in_band, in_line, in_halo, channel, is_read, CHANNELS)
            else:
                parts = more_parts(parts, products, place, repeat, channel, from_band, PARTS, PARTS_NEEDED[index])
                value = weighted_sum(parts, PART_MIX, index)
                if bias is not None:
                    value = tl.where(in_halo[:, None], 0.0, value + bias_value)
                if shortcut is not None:
                    in_item = (repeat * FRAMES + index, channel, source_row[:, None], source_column[:, None])
                    size = (shortcut_rows, shortcut_columns)
                    value += load_shortcut(shortcut, in_item, size, from_band, SHORTCUT_CHANNELS, DIGITS, AVERAGED)
                if residual is not None or halo is not None:  # in the halo, all else is zero
                    value += _load_pixels(residual, in_band, in_line, in_halo, channel, is_read, CHANNELS)
                if halo is not None:
                    value = value.to(halo.dtype.element_ty)  # as the band's neighbours get it
            loaded += (value,)
            if NORM == "group":
                means = moments + frame * GROUPS
                variances = means + (LEADING + repeats * FRAMES) * batch * GROUPS
                statistics += (load_moments(means, variances, EPS, GROUPS, CHANNELS, BLOCK_CHANNELS),)

        frames = earlier
        for index in tl.static_range(FRAMES):
            if len(PARTS) > 0 and x is not None:
                frame = (repeat * FRAMES + index) * batch + item
                in_band = ((frame * rows * columns + source_pixel) * CHANNELS)[:, None] + channel
                tl.store(x + in_band, loaded[index], from_band & is_own_pixel)
            value = loaded[index].to(tl.float32)
            if NORM == "group":
                mean, scale = statistics[index]
                factor = gain * by_channel(scale, BLOCK_CHANNELS)
                value = (value - by_channel(mean, BLOCK_CHANNELS)) * factor + shift
            if NORM == "pixel":
                mean_square = tl.maximum(tl.sum(value * value, 1) * (1 / CHANNELS), EPS * EPS)
                value = value * tl.rsqrt(mean_square)[:, None] * gain
            if NORM == "rms":
                value *= tl.rsqrt(tl.sum(value * value, 1) * (1 / CHANNELS) + EPS)[:, None]
                if gamma is not None:
                    value *= gain
                if beta is not None:
                    value += shift
            value = activated(value, ACTIVATION, slope)
            if len(CLAMP) > 0:
                value = clamp(value, CLAMP[0], CLAMP[1])
            if ONES > 0:
                value = tl.where(channel < CHANNELS, value, 1.0)
            frames += (tl.where(is_read, value, 0.0),)

        # Store each row of MIX. The taps of a target lie side by side in its channels.
        for slot in tl.static_range(len(SLOTS)):
            # The history counts as having no frames for each repeat, and only the last repeat stores it.
            if (SLOTS[slot][2] > 0 or repeat == repeats - 1) and (LEADING == 0 or repeat >= 0):
                target_frame = (repeat * SLOTS[slot][2] + SLOTS[slot][1]) * batch + item
                target_row = (target_frame * padded_pixels + pixel) * SLOTS[slot][4] + SLOTS[slot][3]
                # The target gets no name: targets may differ in type, and a variable in a loop may not.
                in_target = (target_row * WIDTH)[:, None] + channel
                _store(targets[SLOTS[slot][0]], in_target, weighted_sum(frames, MIX, slot), written)
        if PAST > 0:
            earlier = _last_frames(frames, PAST, earlier[0].dtype)
        repeat += 1


@triton.jit
def _load_pixels(
    band: tl.tensor,  # or None, for zeros
    in_band: tl.tensor,
    in_line: tl.tuple,  # pointers to the pixels in the halo's first frame, and this frame's offset; None for no halo
    in_halo: tl.tensor,
    channel: tl.tensor,
    is_read: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Loads each pixel from the band or from the halo. One load for both takes half the registers of two."""
    valid = is_read & (channel < CHANNELS)
    if band is None and in_line is None:
        block = tl.full(valid.shape, 0.0, tl.float32)
    else:
        if band is None:
            first_channel, valid = in_line[0] + in_line[1], valid & in_halo[:, None]
            # The compiler cannot know that the halo's steps keep a pixel aligned. It would drop a hint on an argument.
            if CHANNELS % 8 == 0:
                first_channel = tl.multiple_of(first_channel, 16)
        elif in_line is None:
            first_channel = band + in_band
        else:
            first_channel = either(in_halo, in_line[0] + in_line[1], band + in_band, ALIGNED=CHANNELS % 8 == 0)
        block = tl.load(first_channel[:, None] + channel, valid, 0.0)
    return block


@triton.jit
def load_moments(
    means: tl.tensor,
    variances: tl.tensor,
    EPS: tl.constexpr,
    GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> tl.tuple:
    """Returns a frame's means, and what scales its deviations: one for each group, or if need be for each channel.

    Given a load for each channel, the compiler would lay the whole block out to suit that, through shared memory.
    """
    if CHANNELS == BLOCK_CHANNELS:
        group = tl.arange(0, GROUPS)
    else:
        group = tl.minimum(tl.arange(0, BLOCK_CHANNELS) // (CHANNELS // GROUPS), GROUPS - 1)
    return tl.load(means + group), tl.rsqrt(tl.load(variances + group) + EPS)


@triton.jit
def by_channel(of_groups: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tl.tensor:
    GROUPS: tl.constexpr = of_groups.shape[0]
    repeated = tl.broadcast_to(of_groups[None, :, None], (1, GROUPS, BLOCK_CHANNELS // GROUPS))
    return tl.reshape(repeated, (1, BLOCK_CHANNELS))


@triton.jit
def _load_if(NEEDED: tl.constexpr, pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    block = tl.full(pointers.shape, 0.0, tl.float32).to(pointers.dtype.element_ty)
    if NEEDED:
        block = tl.load(pointers, mask, 0.0)
    return block


@triton.jit
def _store(target: tl.tensor, offsets: tl.tensor, block: tl.tensor, mask: tl.tensor) -> None:
    tl.store(target + offsets, block.to(target.dtype.element_ty), mask)


@triton.jit
def _padding(line: tl.tensor, length: tl.tensor, EDGE: tl.constexpr) -> tl.tuple:
    """Returns the frame's line to read for a line that may lie in the margin, and whether to read it or use zeros."""
    nearest = tl.minimum(tl.maximum(line, 0), length - 1)
    if EDGE == "reflect":
        nearest = 2 * nearest - line
    if EDGE == "circular":
        nearest = (line + length) % length
    return nearest, (nearest == line) | (EDGE != "zeros")


@triton.jit
def _last_frames(frames: tl.tuple, COUNT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """Returns the last frames, rounded as a history is. So one long chunk computes what several short ones do."""
    last: tl.tuple = ()
    for index in tl.static_range(len(frames) - COUNT, len(frames)):
        last += (frames[index].to(DTYPE),)
    return last


def epilogue_and_prologue(operator: EpilogueAndPrologue, launch: Launch) -> None:
    prologue(operator.prologue, launch, operator.epilogue)


def prologue(operator: Prologue, launch: Launch, epilogue: Epilogue | None = None) -> None:
    inputs = launch.inputs
    targets = tuple(launch.outputs.values())
    products: tuple[Tensor, ...]
    of_epilogue: dict[str, Any]
    if epilogue is None:
        x: Tensor | None = dense(inputs["x"])
        batch = len(inputs["x"]) // operator.frames
        operator = with_leading_frames_as_past(operator)
        repeats, products, of_epilogue = most_repeats(operator), (), _NO_EPILOGUE
    else:
        x = inputs.get("x")
        batch = len(inputs["product0"]) // epilogue.frames[0]
        repeats, products = most_repeats(operator, epilogue), products_of(epilogue, launch)
        widths = tuple(product.shape[1] for product in products)
        of_epilogue = part_constants(one_epilogue_repeat(epilogue, repeats), widths)

    channels = inputs["x"].shape[1] if epilogue is None else epilogue.channels
    top, left, bottom, right = operator.margins
    _, _, padded_rows, padded_columns = targets[0].shape
    halo, (halo_frame_step, halo_line_step, halo_pixel_step) = _halo_and_steps(inputs.get("halo"), operator.halo_axis)
    constants = _constants(one_prologue_repeat(operator, repeats), channels, repeats > 1)
    normalises_pixels = operator.norm in PIXEL_NORMS
    tensors = sum(constants["USED"]) + len(of_epilogue["PARTS"])
    pixels = padded_rows * padded_columns
    shape = launch.shapes["prologue"]
    on_gpu = blocks.rows_per_block(shape, constants["BLOCK_CHANNELS"], tensors, normalises_pixels)
    block_pixels = grown_if_interpreted(on_gpu, pixels)
    needs_many_registers = (tensors > 3 or channels % 8 != 0) and targets[0].itemsize == 2
    # By themselves these stay within the limit. Told of it, ptxas aims at it, and spills.
    has_joined_norms = len(of_epilogue["PARTS"]) > 1 and normalises_pixels
    run_kernel(
        prologue_kernel,
        (ceil_div(pixels, block_pixels), batch),
        targets[0].device,
        shape,
        registers=REGISTERS_FOR_TWO_BLOCKS if needs_many_registers and not has_joined_norms else None,
        x=x,
        moments=inputs.get("moments"),
        gamma=inputs.get("gamma"),
        beta=inputs.get("beta"),
        slopes=inputs.get("slopes"),
        halo=halo,
        mask=inputs.get("mask"),
        past=dense(inputs["past"]) if "past" in inputs else None,
        targets=targets,
        products=products,
        bias=inputs.get("bias"),
        rows=padded_rows - top - bottom,
        columns=padded_columns - left - right,
        repeats=repeats,
        halo_frame_step=halo_frame_step,
        halo_line_step=halo_line_step,
        halo_pixel_step=halo_pixel_step,
        GROUPS=inputs["moments"].shape[2] if "moments" in inputs else 0,
        BLOCK_PIXELS=block_pixels,
        **constants,
        **of_epilogue,
        **residual_arguments(epilogue, launch),
    )


def _halo_and_steps(halo: Tensor | None, axis: int) -> tuple[Tensor | None, tuple[int, int, int]]:
    """Returns the halo with its pixels dense and aligned, and its strides from frame, line and pixel to the next."""
    if halo is None:
        return None, (0, 0, 0)
    frame_step, channel_step, row_step, column_step = halo.stride()
    is_aligned = halo.shape[1] % 8 != 0 or all(step % 8 == 0 for step in (frame_step, row_step, column_step))
    if channel_step != 1 or not is_aligned or halo.data_ptr() % 16 != 0:
        halo = dense(halo)
        frame_step, _, row_step, column_step = halo.stride()
    if axis == 2:
        return halo, (frame_step, row_step, column_step)
    return halo, (frame_step, column_step, row_step)


@cache
def _constants(one_repeat: Prologue, channels: int, has_repeats: bool) -> dict[str, Any]:
    """Returns the kernel's constants that follow from the operator."""
    whole_mix = one_repeat.mix + one_repeat.history  # the rows of the operands, and then those of the history
    is_read = [any(column) for column in zip(*whole_mix, strict=True)]
    if has_repeats:  # a frame that one repeat passes over may be read by the next, or end up in the history
        past, own = is_read[: -one_repeat.frames], is_read[-one_repeat.frames :]
        is_read = [any(past[: index + 1]) for index in range(len(past))] + [any(past) or flag for flag in own]
    return {
        "CHANNELS": channels,
        "FRAMES": one_repeat.frames,
        "PAST": past_frames(one_repeat),
        "NORM": one_repeat.norm,
        "EPS": one_repeat.eps,
        "ACTIVATION": one_repeat.activation,
        "SLOPE": one_repeat.slope,
        "CLAMP": one_repeat.clamp,
        "ONES": one_repeat.ones,
        "MARGINS": one_repeat.margins,
        "HALO_AXIS": one_repeat.halo_axis,
        "EDGE": one_repeat.edge,
        "USED": tuple(is_read),
        "MIX": whole_mix,
        "SLOTS": _slots(one_repeat),
        "BLOCK_CHANNELS": next_power_of_two(channels + one_repeat.ones),
    }


def _slots(one_repeat: Prologue) -> tuple[tuple[int, int, int, int, int], ...]:
    """Returns the kernel's SLOTS. The history is one more target after the operands, with a single tap."""
    slots = []
    for target, (frames, taps) in enumerate(one_repeat.operands):
        slots += [(target, frame, frames, tap, taps) for frame in range(frames) for tap in range(taps)]
    history = len(one_repeat.operands)
    slots += [(history, frame, 0, 0, 1) for frame in range(len(one_repeat.history))]
    return tuple(slots)
