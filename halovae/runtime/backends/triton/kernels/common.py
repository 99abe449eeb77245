"""What the kernels and their launchers share."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.quantities import next_power_of_two
from halovae.bundle.manifest import Sizes
from halovae.errors import BackendError, brief
from halovae.runtime.backends.triton.blocks import USUAL_SHAPE
from halovae.runtime.backends.tuning import BlockShape

_REGISTERS = 2**16  # of a multiprocessor
REGISTERS_FOR_TWO_BLOCKS = _REGISTERS // (2 * USUAL_SHAPE.threads)

# The interpreter gets larger blocks: its time depends on the number of programs, and it has no registers to run out of.
INTERPRETERS_GROWTH = 8
BLOCK_GROWTH = INTERPRETERS_GROWTH if triton.knobs.runtime.interpret else 1


@dataclass(frozen=True)
class Launch:
    """The tensors of one call of a fused operator, by the operator's names for them. A launcher fills `outputs`."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    sizes: Sizes
    shapes: Mapping[str, BlockShape]  # by the kernel's name


def run_kernel(
    kernel: Any,
    grid: tuple[int, ...],
    device: torch.device,
    shape: BlockShape = USUAL_SHAPE,
    registers: int | None = None,
    **arguments: Any,
) -> None:
    """Launches a kernel on the current stream. For tensors on the meta device, it only compiles the kernel.

    `registers` is how many a thread is to have. Without it, ptxas may spill a few to fit one more block, or take a few
    too many for two blocks.
    """
    only_compiles = device.type == "meta"
    try:
        if not triton.knobs.runtime.interpret:
            arguments |= _compiler_options(triton.runtime.driver.active.get_current_device(), shape, registers)
        kernel.run(grid=grid, warmup=only_compiles, **arguments)
    except Exception as error:  # Triton's compiler, a C compiler or the driver: their errors share no base
        raise BackendError(
            f"Triton cannot compile or launch {kernel.fn.__name__} ({root_cause(error)}); "
            'use --backend torch, or backend="torch" in Python'
        ) from error


@cache
def _compiler_options(current_gpu: Hashable, shape: BlockShape, registers: int | None) -> dict[str, Any]:
    target = triton.runtime.driver.active.get_current_target()
    options = {"num_warps": shape.threads // target.warp_size, "enable_fp_fusion": True}  # AMD's may have 64 lanes
    if registers is not None and shape.growth == 1 and target.backend == "cuda":  # no other compiler has this option
        options["maxnreg"] = min(registers, _REGISTERS // shape.threads)
    return options


def grown_if_interpreted(on_gpu: int, rows: int) -> int:
    """Returns how many of a tensor's `rows` a block has in this process. The interpreter pays for idle ones too."""
    if BLOCK_GROWTH == 1:
        return on_gpu
    return min(on_gpu * BLOCK_GROWTH, next_power_of_two(rows))


def tile_block(shape: BlockShape, channels: int, tiles: int, elements_per_thread: int) -> tuple[int, int]:
    """Returns the tiles and the channels of a block. Each thread holds all pixels of a tile for its elements."""
    block_channels = min(next_power_of_two(channels), shape.threads)
    on_gpu = elements_per_thread * shape.growth * shape.threads // block_channels
    # A tile takes the interpreter hundreds of operations, so its blocks grow more than others do.
    return grown_if_interpreted(on_gpu * BLOCK_GROWTH**2, tiles), block_channels


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, channels_last: bool) -> Tensor:
    """Returns a new tensor. `channels_last` applies only to one of four axes."""
    layout = torch.channels_last if channels_last and len(shape) == 4 else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)


def root_cause(error: BaseException) -> str:
    """Returns the innermost error's message. Triton wraps an error once for each function that it was compiling."""
    while error.__cause__ is not None:
        error = error.__cause__
    # The text of one of Triton's own errors starts with source code, so its message is taken from this attribute.
    message: str | None = getattr(error, "error_message", None)
    return message if message else brief(error)


# Small tables on the device. As a kernel's constants, other values would make Triton compile the kernel anew.

Table: TypeAlias = tuple[tuple[float, ...], ...]

_ALIVE: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def on_device(table: Table, dtype: torch.dtype, device: torch.device) -> Tensor:
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return _upload(table, dtype, device, stream)


def live_tables() -> list[Tensor]:
    return list(_ALIVE.values())


def release_tables() -> None:
    _upload.cache_clear()


@lru_cache(maxsize=4096)
def _upload(table: Table, dtype: torch.dtype, device: torch.device, stream: int | None) -> Tensor:
    """Copies a table to the device without waiting, since another rank can hold the stream up.

    Only later work on the same stream is sure to see the copy, so `stream` is part of the cache's key.
    """
    tensor = torch.tensor(table, dtype=dtype, device="cpu").to(device, non_blocking=True)
    _ALIVE[id(tensor)] = tensor
    return tensor


# The functions that kernels call


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _sigmoid(x)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """Computes it by `exp2` and `rsqrt`, which are one instruction each. `exp` and a division take several."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -1.4426950408889634))  # the logarithm of e
    return root * root


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    """Applies one of a Prologue's activations, and leaves NaN as it is."""
    if ACTIVATION == "silu":
        x = silu(x)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    if ACTIVATION == "leaky-relu" or ACTIVATION == "prelu":
        x = tl.where(x < 0, x * slope, x)
    if ACTIVATION == "mish":  # as in the operator's body
        falling = _sigmoid(-x)
        x = silu(x) * (1.0 + falling) / (1.0 + falling * falling)
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.5**0.5))
    if ACTIVATION == "gelu-tanh":
        x = 0.5 * x * (1.0 + _tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))  # the root of 2 / pi
    if ACTIVATION == "tanh":
        x = _tanh(x)
    if ACTIVATION == "sigmoid":
        x = _sigmoid(x)
    return x


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x))


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Limits `x` to a range, and leaves NaN as it is."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def either(condition: tl.tensor, pointer: tl.tensor, other: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """tl.where for pointers into two tensors. For AMD, Triton 3.6 can compile that only as a choice of integers."""
    result = tl.where(condition, pointer.to(tl.int64), other.to(tl.int64)).to(pointer.dtype)
    if ALIGNED:  # the compiler forgets that, and Triton 3.6 would drop the caller's hint
        result = tl.multiple_of(result, 16)
    return result


@triton.jit
def chosen(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns one of some aligned pointers, by an index that is known only at run time."""
    pointer = pointers[0]
    for other in tl.static_range(1, len(pointers)):
        pointer = either(index == other, pointers[other], pointer, ALIGNED=True)
    return pointer


@triton.jit
def weighted_sum(terms: tl.tuple, MIX: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """Sums blocks in float32, weighted by one row of a matrix. The terms with a weight of 0 are not compiled."""
    weighted: tl.tuple = ()
    for column in tl.static_range(len(terms)):
        if MIX[ROW][column] == 1:
            weighted += (terms[column].to(tl.float32),)
        elif MIX[ROW][column] != 0:
            weighted += (MIX[ROW][column] * terms[column].to(tl.float32),)
    # A sum that started from 0.0 would cost one more addition, which the compiler must keep for the sake of -0.0.
    total = weighted[0] if len(weighted) > 0 else tl.full(terms[0].shape, 0.0, tl.float32)
    for index in tl.static_range(1, len(weighted)):
        total += weighted[index]
    return total
