"""Winograd's F(4x4, 3x3) in space: its matrices, its weights, and the convolutions that run by it.

It needs a quarter of the multiplications. But its operands and products are 2.25 times as large, and its weights four
times, so it pays only where there are many channels.
"""

from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from halovae._util.devices import exact_products
from halovae._util.quantities import ceil_div
from halovae._util.winograd import transforms
from halovae.bundle.graphs import attributes_of
from halovae.bundle.operators import Matrix
from halovae.runtime.backends.tuning import Tuning

TILE = 4  # the side of the square of pixels that one transform makes
TILE_POINTS = (TILE + 2) ** 2  # of the square that it reads
TILED_GROWTH = TILE_POINTS // 9  # of a filter's bytes
WIDE = 512  # channels

# On unrelated pixels, these points amplify rounding about twice along each axis.
TRANSFORMS = transforms((0.0, 1.5, -1.5, 0.625, -0.625))
INPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.inputs.tolist()))
OUTPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.outputs.tolist()))


class Widths(NamedTuple):
    inputs: int
    outputs: int

    def __str__(self) -> str:
        return f"{self.inputs}-{self.outputs}"

    @property
    def can_be_tuned(self) -> bool:
        return min(self) >= WIDE // 2

    def is_tiled(self, tuning: Tuning) -> bool:
        """Whether to transform such a convolution: as the tuning says, and otherwise if it is wide."""
        return self.can_be_tuned and tuning.spatial_winograd.get(str(self), max(self) >= WIDE)


def tile_count(rows: int, columns: int) -> int:
    return ceil_div(rows, TILE) * ceil_div(columns, TILE)


def widths_of(node: ir.Node) -> Widths | None:
    """Returns those of one group of a 3x3 convolution that has no bias, stride or dilation, and otherwise None."""
    if node.op_type != "Conv" or len(node.inputs) != 2:
        return None
    weights = node.inputs[1]
    assert weights is not None and weights.const_value is not None
    all_outputs, inputs, *filter_size = weights.const_value.shape.numpy()
    attributes = attributes_of(node)
    top, left, bottom, right = attributes["pads"]
    is_plain = filter_size == [3, 3] and tuple(attributes["strides"]) == (1, 1) and (top, left) == (bottom, right)
    is_dilated = "dilations" in attributes
    return Widths(inputs, all_outputs // attributes["group"]) if is_plain and not is_dilated else None


def tiled_weights(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Turns (outputs, inputs, 3, 3) into a matrix for each point, (points, outputs, inputs), and returns their scale.

    The matrices are divided by the scale, which leaves no row longer than 1. So whatever the size of the weights, a
    product is no larger than the length of one pixel's normalised channels.
    """
    outputs, inputs, _, _ = filters.shape
    of_nine_taps = torch.kron(TRANSFORMS.taps, TRANSFORMS.taps).to(filters.device, torch.float32)
    with exact_products():
        points = (of_nine_taps @ filters.float().permute(2, 3, 0, 1).reshape(9, -1)).view(-1, outputs, inputs)
    scale = points.norm(dim=2).amax().clamp_min(torch.finfo(torch.float32).tiny)
    # The output transform amplifies rounding, and float16 has three more bits than bfloat16.
    dtype = torch.float16 if filters.itemsize == 2 else filters.dtype
    return points.div_(scale).to(dtype), scale.view(1)
