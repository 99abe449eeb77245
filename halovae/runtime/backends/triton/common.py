"""What the kernels and their launchers share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import next_power_of_two
from halovae.bundle.sizes import Sizes
from halovae.runtime.backends.triton.blocks import WARPS
from halovae.runtime.backends.triton.errors import KernelError, root_cause

# The interpreter gets larger blocks: its time depends on the number of programs, and it has no registers to run out of.
INTERPRETERS_GROWTH = 8
BLOCK_GROWTH = INTERPRETERS_GROWTH if triton.knobs.runtime.interpret else 1


@dataclass(frozen=True)
class Launch:
    """The tensors of one call of a fused operator, by the operator's names for them. A launcher fills `outputs`."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    sizes: Sizes


def run_kernel(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **constants: Any) -> None:
    """Launches a kernel on the current stream. For tensors on the meta device, it only compiles the kernel."""
    only_compiles = device.type == "meta"
    try:
        kernel.run(*args, grid=grid, warmup=only_compiles, num_warps=WARPS, enable_fp_fusion=True, **constants)
    except Exception as error:  # Triton's compiler, a C compiler or the driver: their errors share no base
        raise KernelError(
            f"Triton cannot compile or launch {kernel.fn.__name__} ({root_cause(error)}); "
            'use --backend torch, or backend="torch" in Python'
        ) from error


def grown_if_interpreted(on_gpu: int, rows: int) -> int:
    """Returns how many of a tensor's `rows` a block has in this process. The interpreter pays for idle ones too."""
    if BLOCK_GROWTH == 1:
        return on_gpu
    return min(on_gpu * BLOCK_GROWTH, next_power_of_two(rows))


def tiles_per_block(on_gpu: int, tiles: int) -> int:
    """Returns the tiles that a block has in this process. A tile takes the interpreter hundreds of operations."""
    return grown_if_interpreted(on_gpu * BLOCK_GROWTH**2, tiles)


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    """Returns a new tensor. `channels_last` applies only to one of four axes."""
    layout = torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr) -> tl.tensor:
    """Applies one of a Prologue's activations, and leaves NaN as it is."""
    if ACTIVATION == "silu":
        x = silu(x)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == "leaky-relu":
        x = tl.where(x < 0, x * SLOPE, x)
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.5**0.5))
    if ACTIVATION == "gelu-tanh":
        x = 0.5 * x * (1.0 + _tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))  # the root of 2 / pi
    if ACTIVATION == "tanh":
        x = _tanh(x)
    if ACTIVATION == "sigmoid":
        x = 1.0 / (1.0 + tl.exp(-x))
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Limits `x` to a range, and leaves NaN as it is."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def chosen(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns one of some aligned pointers, by an index that is known only at run time."""
    pointer = pointers[0]
    if len(pointers) > 1:
        for other in tl.static_range(1, len(pointers)):
            pointer = tl.where(index == other, pointers[other], pointer)
        pointer = tl.multiple_of(pointer, 16)  # the compiler forgets the alignment of what tl.where has chosen
    return pointer


@triton.jit
def weighted_sum(terms: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """Sums blocks in float32, weighted by one row of a matrix. The terms with a weight of 0 are not compiled."""
    total = tl.full(terms[0].shape, 0.0, tl.float32)
    for column in tl.static_range(len(terms)):
        if MIX[ROW][column] != 0:
            total += MIX[ROW][column] * terms[column].to(tl.float32)
    return total
