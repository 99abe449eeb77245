"""Launches a TiledFilter: the steps on pixels, the input transforms, a batched product for each operand, and the rest.

The steps on pixels take a launch of their own. Tiles overlap and each frame enters several operands, so the kernel of
the input transforms reads a pixel about twelve times, and a pixel norm needs all channels where it holds only some.
"""

from functools import cache

import torch
from msgspec import structs
from torch import Tensor

from halovae.bundle.operators import Prologue
from halovae.runtime.backends.spatial_winograd import TILE_POINTS, tile_count
from halovae.runtime.backends.triton.common import Launch, empty
from halovae.runtime.backends.triton.compounds import TiledFilter
from halovae.runtime.backends.triton.copy import dense
from halovae.runtime.backends.triton.prologue import prologue
from halovae.runtime.backends.triton.repeats import past_frames
from halovae.runtime.backends.triton.tables import on_device
from halovae.runtime.backends.triton.tile_inputs import tile_inputs
from halovae.runtime.backends.triton.tile_outputs import tile_outputs


def tiled_filter(operator: TiledFilter, launch: Launch) -> None:
    operands = _operands(operator, launch)
    products = []
    for index in range(len(operands)):  # each operand is freed as soon as it is spent
        products.append(torch.bmm(operands.pop(0), launch.inputs[f"filter{index}"].mT))
    tile_outputs(operator.epilogue, products, launch)


def _operands(operator: TiledFilter, launch: Launch) -> list[Tensor]:
    x = launch.inputs["x"]
    count, channels, rows, columns = x.shape
    top, left, bottom, right = operator.prologue.margins
    padded_shape = (count, channels, top + rows + bottom, left + columns + right)
    normalised = empty(padded_shape, x.dtype, x.device, channels_last=True)
    inputs = {name: tensor for name, tensor in launch.inputs.items() if name not in ("bias", "residual")}
    outputs = {"operand0": normalised}
    if "history" in launch.outputs:
        outputs["history"] = launch.outputs["history"]
    prologue(_without_mixing(operator.prologue), Launch(inputs, outputs, launch.sizes))

    batch = count // operator.prologue.frames
    tiles = tile_count(*launch.outputs["y"].shape[2:])
    dtype = launch.inputs["filter0"].dtype
    operands = [
        x.new_empty((TILE_POINTS, frames * batch * tiles, channels), dtype=dtype)
        for frames, _ in operator.prologue.operands
    ]
    past = dense(inputs["past"]) if "past" in inputs else None
    tile_inputs(operator, past, normalised, on_device(operator.prologue.mix, torch.float32, x.device), operands)
    return operands


@cache
def _without_mixing(operator: Prologue) -> Prologue:
    """Returns the Prologue that keeps the same history, and whose one operand is the chunk's own frames."""
    sources = range(past_frames(operator) + operator.frames)
    own_frames = sources[-operator.frames :]
    mix = tuple(tuple(float(source == frame) for source in sources) for frame in own_frames)
    return structs.replace(operator, operands=((operator.frames, 1),), mix=mix)
