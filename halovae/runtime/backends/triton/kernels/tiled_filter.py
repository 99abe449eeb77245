"""Launches a TiledFilter: the steps on pixels, the input transforms, a batched product for each operand, and the rest.

The steps on pixels and the transform along time take a launch of their own. Tiles overlap, so the kernel of the input
transform would do that work more than twice. And a pixel norm needs all channels, where that kernel holds only some.
"""

from dataclasses import replace
from functools import cache

import torch
from msgspec import structs
from torch import Tensor

from halovae.bundle.operators import Prologue
from halovae.runtime.backends.triton.compounds import TiledFilter
from halovae.runtime.backends.triton.kernels.launching import Launch, empty
from halovae.runtime.backends.triton.kernels.prologue import prologue
from halovae.runtime.backends.triton.kernels.tile_inputs import tile_inputs
from halovae.runtime.backends.triton.kernels.tile_outputs import tile_outputs
from halovae.runtime.backends.triton.tile_weights import TILE_POINTS, tile_count


def tiled_filter(operator: TiledFilter, launch: Launch) -> None:
    operands = _operands(operator, launch)
    products = []
    for index in range(len(operands)):  # each operand is freed as soon as it is spent
        products.append(torch.bmm(operands.pop(0), launch.inputs[f"filter{index}"].mT))
    tile_outputs(operator.epilogue, products, launch)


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
    tile_inputs(operator, mixed, operands, launch)
    return operands


@cache
def _with_one_operand(operator: Prologue) -> Prologue:
    """Returns the Prologue whose operand has the first frame of each of these, then the second of each, and so on."""
    frames, _ = operator.operands[0]
    mix = tuple(row for frame in range(frames) for row in operator.mix[frame::frames])
    return structs.replace(operator, operands=((len(mix), 1),), mix=mix)
