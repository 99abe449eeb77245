"""The Delay kernel. It completes a result that already has the chunk's own frames, and stores the history.

Each program takes some elements through the frames that need work: those of the past, and any outside the clip.
"""

import triton
import triton.language as tl

from halovae._util.quantities import ceil_div
from halovae.bundle.operators import Delay
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import Launch, either, grown_if_interpreted, run_kernel
from halovae.runtime.backends.triton.kernels.copy import copy, dense


@triton.jit(do_not_specialize=["pixels", "frames", "rate", "first", "last"])
def delay_kernel(
    past: tl.tensor,
    step: tl.tensor,
    flush: tl.tensor,
    y: tl.tensor,
    history: tl.tensor,
    pixels: tl.int32,  # of one frame
    frames: tl.int32,  # of `y`
    rate: tl.int32,  # the frames of one step
    first: tl.int32,
    last: tl.int32,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,  # the frames of `past` and of `history`
    BLOCK: tl.constexpr,
) -> None:
    # The clip's first and last frames among those of `y`.
    end = tl.minimum(tl.maximum(last - rate * tl.load(flush).to(tl.int32), 0), frames - 1)
    start = tl.minimum(tl.maximum(first - rate * tl.load(step).to(tl.int32), 0), end)
    frame_size = pixels.to(tl.int64) * CHANNELS
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = element < frame_size

    # The first PAST frames of `y`, and then the last. Any frames outside the clip are like the first or the last.
    values: tl.tuple = ()
    for index in tl.static_range(2 * PAST):
        source = tl.minimum(tl.maximum(index if index < PAST else frames - 2 * PAST + index, start), end)
        tensor = either(source < PAST, past, y, ALIGNED=True)
        values += (tl.load(tensor + source * frame_size + element, valid),)
    for index in tl.static_range(PAST):
        tl.store(y + index * frame_size + element, values[index], valid)
        tl.store(history + index * frame_size + element, values[PAST + index], valid)
    _fill(y + element, frame_size, start * 0 + PAST, start, values[0], valid)
    _fill(y + element, frame_size, tl.maximum(end + 1, PAST), frames, values[2 * PAST - 1], valid)


@triton.jit
def _fill(
    in_first_frame: tl.tensor, step: tl.tensor, start: tl.tensor, stop: tl.tensor, value: tl.tensor, valid: tl.tensor
) -> None:
    frame = start
    while frame < stop:
        tl.store(in_first_frame + frame * step, value, valid)
        frame += 1


def delay(operator: Delay, launch: Launch) -> None:
    x, past, y = launch.inputs["x"], launch.inputs["past"], launch.outputs["y"]
    new_frames = y[len(past) :]
    if x.data_ptr() != new_frames.data_ptr():
        copy(new_frames, x)
    frames, channels, rows, columns = y.shape
    elements = channels * rows * columns
    shape = launch.shapes["delay"]
    block = grown_if_interpreted(blocks.elements_per_load(shape), elements)
    run_kernel(
        delay_kernel,
        (ceil_div(elements, block),),
        y.device,
        shape,
        past=dense(past),
        step=launch.inputs["step"],
        flush=launch.inputs["flush"],
        y=y,
        history=launch.outputs["history"],
        pixels=rows * columns,
        frames=frames,
        rate=len(x) // operator.steps,
        first=operator.first,
        last=operator.last,
        CHANNELS=channels,
        PAST=len(past),
        BLOCK=block,
    )
