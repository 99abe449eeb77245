"""What the kernels and their launchers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae.bundle.sizes import Sizes
from halovae.runtime.backends.triton.blocks import WARPS

# The interpreter's time goes by the number of programs, and it has no registers to run out of.
BLOCK_GROWTH = 8 if triton.knobs.runtime.interpret else 1


@dataclass(frozen=True)
class Launch:
    """The tensors of one call of a fused operator, by name. The outputs are there to be filled."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    sizes: Sizes


def start(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any) -> None:
    """Launch a kernel on the current stream. For tensors on the meta device, only compile it."""
    kernel.run(*args, grid=grid, warmup=device.type == "meta", num_warps=WARPS, enable_fp_fusion=True, **constants)


def grown(rows: int) -> int:
    """The rows of a block, where it runs."""
    return rows * BLOCK_GROWTH


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def weighted_sum(terms: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """One row of a matrix times a tuple of blocks. Zeros in the row cost nothing."""
    total = tl.full(terms[0].shape, 0.0, tl.float32)
    for column in tl.static_range(len(terms)):
        if MIX[ROW][column] != 0:
            total += MIX[ROW][column] * terms[column].to(tl.float32)
    return total
