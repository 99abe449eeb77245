"""The matrices of Winograd in space as the kernels take them, and the filters in their type. It needs no Triton."""

import torch
from torch import Tensor

from halovae.bundle.operators import Matrix
from halovae.runtime.backends.spatial_winograd import TRANSFORMS, filter_points

INPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.inputs.tolist()))
OUTPUT_TRANSFORM: Matrix = tuple(map(tuple, TRANSFORMS.outputs.tolist()))


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """The output transform amplifies rounding, and float16 has three more bits than bfloat16."""
    return torch.float16 if dtype.itemsize == 2 else dtype


def tiled_weights(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Turns (outputs, inputs, 3, 3) into a matrix for each point, (points, outputs, inputs), and returns their scale.

    The matrices are divided by the scale, which leaves no row longer than 1. So whatever the size of the weights, a
    product is no larger than the length of one pixel's normalised channels.
    """
    points = filter_points(filters)
    scale = points.norm(dim=2).amax().clamp_min(torch.finfo(torch.float32).tiny)
    return points.div_(scale).to(operand_dtype(filters.dtype)), scale.view(1)
