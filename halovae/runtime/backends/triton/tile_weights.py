"""The matrices of Winograd's F(4x4, 3x3), and the filters that it multiplies by. It needs no Triton."""

import torch
from torch import Tensor

from halovae._util.winograd import transforms
from halovae.bundle.operators import Matrix

# On unrelated pixels, these points amplify rounding about twice along each axis.
_TRANSFORMS = transforms((0.0, 1.5, -1.5, 0.625, -0.625))

INPUT_TRANSFORM: Matrix = tuple(map(tuple, _TRANSFORMS.inputs.tolist()))
OUTPUT_TRANSFORM: Matrix = tuple(map(tuple, _TRANSFORMS.outputs.tolist()))


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    """The output transform amplifies rounding, and float16 has three more bits than bfloat16."""
    return torch.float16 if dtype.itemsize == 2 else dtype


def tiled_weights(filters: Tensor) -> tuple[Tensor, Tensor]:
    """Turns (outputs, inputs, 3, 3) into a matrix for each point, (points, outputs, inputs), and returns their scale.

    The matrices are divided by the scale, which leaves no row longer than 1. So whatever the size of the weights, a
    product is no larger than the length of one pixel's normalised channels.
    """
    outputs, inputs, _, _ = filters.shape
    of_nine_taps = torch.kron(_TRANSFORMS.taps, _TRANSFORMS.taps).to(filters.device, torch.float32)
    taps = filters.float().permute(2, 3, 0, 1).reshape(9, outputs * inputs)
    points = (of_nine_taps @ taps).view(-1, outputs, inputs)
    scale = points.norm(dim=2).amax().clamp_min(torch.finfo(torch.float32).tiny)
    return points.div_(scale).to(operand_dtype(filters.dtype)), scale.view(1)
