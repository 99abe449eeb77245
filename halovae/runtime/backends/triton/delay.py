"""The Delay kernel. Each program copies some elements of one frame, from a source that it picks at run time."""

import triton
import triton.language as tl

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Delay
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, grown_if_interpreted, run_kernel
from halovae.runtime.backends.triton.copy import dense


@triton.jit(do_not_specialize=["pixels", "past_frames", "first", "last"])
def delay_kernel(
    x: tl.tensor,
    past: tl.tensor,
    step: tl.tensor,
    flush: tl.tensor,
    y: tl.tensor,
    history: tl.tensor,
    pixels: tl.int32,  # of one frame
    past_frames: tl.int32,
    first: tl.int32,
    last: tl.int32,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    frame, frames = tl.program_id(1), tl.num_programs(1)
    rate = frames - past_frames
    source = tl.maximum(frame, first - rate * tl.load(step).to(tl.int32))
    source = tl.minimum(source, last - rate * tl.load(flush).to(tl.int32))
    source = tl.minimum(tl.maximum(source, 0), frames - 1)

    frame_size = pixels.to(tl.int64) * CHANNELS
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    valid = element < frame_size
    if source < past_frames:
        values = tl.load(past + source * frame_size + element, valid)
    else:
        values = tl.load(x + (source - past_frames) * frame_size + element, valid)
    tl.store(y + frame * frame_size + element, values, valid)
    if frame >= rate:
        tl.store(history + (frame - rate) * frame_size + element, values, valid)


def delay(operator: Delay, launch: Launch) -> None:
    inputs, y = launch.inputs, launch.outputs["y"]
    frames, channels, rows, columns = y.shape
    elements = channels * rows * columns
    block = grown_if_interpreted(blocks.ELEMENTS_PER_LOAD, elements)
    run_kernel(
        delay_kernel,
        (ceil_div(elements, block), frames),
        y.device,
        dense(inputs["x"]),
        dense(inputs["past"]),
        inputs["step"],
        inputs["flush"],
        y,
        launch.outputs["history"],
        rows * columns,
        len(inputs["past"]),
        operator.first,
        operator.last,
        CHANNELS=channels,
        BLOCK=block,
    )
