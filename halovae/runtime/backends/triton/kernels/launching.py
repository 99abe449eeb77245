"""What the kernels' launchers share."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from halovae._util.arithmetic import next_power_of_two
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


def tiles_per_block(on_gpu: int, tiles: int) -> int:
    """Returns the tiles that a block has in this process. A tile takes the interpreter hundreds of operations."""
    return grown_if_interpreted(on_gpu * BLOCK_GROWTH**2, tiles)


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
