"""The kernel that moves data between any two layouts: for Rearrange, Concat and Cast, and for a chunk's result.

It sees the target as a matrix, whose columns are the last few axes and whose rows are all the others. Any further axes
of the source are averaged. Sizes and strides reach the kernel in a small table on the device, because Triton would
compile the kernel anew for other values in a tuple.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.quantities import ceil_div, next_power_of_two
from halovae.bundle.manifest import evaluate
from halovae.bundle.operators import Rearrange
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.kernels.common import (
    Launch,
    clamp,
    empty,
    grown_if_interpreted,
    on_device,
    run_kernel,
)

_WIDEST_BLOCK = 256


class _TableRow(NamedTuple):
    """What the kernel's table says of one axis."""

    size: int
    in_source: int  # a stride, as is the next
    in_target: int
    multiplier: int  # with these two, `index // size` is `2 * index * multiplier >> 32 + shift`, for 31 bits of index
    shift: int


def _table_row(size: int, in_source: int, in_target: int) -> _TableRow:
    shift = (size - 1).bit_length()
    return _TableRow(size, in_source, in_target, ceil_div(2 ** (31 + shift), size), shift)


@triton.jit
def _offsets(index: tl.tensor, table: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Turns a flat index over COUNT of the table's axes, from FIRST on, into offsets in the source and the target.

    A GPU has no instruction that divides integers, so the table has a multiplier for each size.
    """
    in_source = (index * 0).to(tl.int64)
    in_target = in_source
    index = index.to(tl.uint32)
    for number in tl.static_range(FIRST + COUNT - 1, FIRST - 1, -1):
        axis, position = table + 5 * number, index
        if number > FIRST:
            index = tl.umulhi(2 * index, tl.load(axis + 3).to(tl.uint32)) >> tl.load(axis + 4).to(tl.uint32)
            position -= index * tl.load(axis).to(tl.uint32)
        in_source += position.to(tl.int64) * tl.load(axis + 1)
        in_target += position.to(tl.int64) * tl.load(axis + 2)
    return in_source, in_target


@triton.jit(do_not_specialize=["rows", "run"], do_not_specialize_on_alignment=["source", "target", "not_finite"])
def copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    not_finite: tl.tensor,  # if given, it is set to 1 when the source holds NaN or infinity
    table: tl.tensor,  # a `_TableRow` for each axis
    rows: tl.int32,
    run: tl.int32,  # how many elements of the source are averaged for each one of the target
    ROW_AXES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    MEAN_AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SOURCE_ALIGNED: tl.constexpr,  # so that it can be read 16 bytes at a time
    TARGET_ALIGNED: tl.constexpr,
    CLAMP: tl.constexpr,  # (low, high), or ()
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # The compiler spreads a block's last axis over the threads. If that were a few columns, each of those threads would
    # work out the same row's offsets.
    ROW_AXIS: tl.constexpr = 1 if BLOCK_COLUMNS <= 4 else 0
    valid = tl.expand_dims(row < rows, 1 - ROW_AXIS) & tl.expand_dims(column < COLUMNS, ROW_AXIS)
    row_in_source, row_in_target = _offsets(row, table, 0, ROW_AXES)
    column_in_source, column_in_target = _offsets(column, table, ROW_AXES, COLUMN_AXES)
    source_rows, target_rows = source + row_in_source, target + row_in_target
    # In an aligned row the elements are adjacent. Saying so lets the compiler move 16 bytes at a time.
    if SOURCE_ALIGNED:
        source_rows, column_in_source = tl.multiple_of(source_rows, 16), column
    if TARGET_ALIGNED:
        target_rows, column_in_target = tl.multiple_of(target_rows, 16), column
    sources = tl.expand_dims(source_rows, 1 - ROW_AXIS) + tl.expand_dims(column_in_source, ROW_AXIS)
    targets = tl.expand_dims(target_rows, 1 - ROW_AXIS) + tl.expand_dims(column_in_target, ROW_AXIS)

    value = tl.load(sources, valid, 0.0).to(tl.float32)
    if MEAN_AXES > 0:
        step = run * 0 + 1  # 1, with the type of `run`
        while step < run:
            offset, _ = _offsets(step, table, ROW_AXES + COLUMN_AXES, MEAN_AXES)
            value += tl.load(sources + offset, valid, 0.0).to(tl.float32)
            step += 1
        value /= run.to(tl.float32)
    if not_finite is not None:
        finite = tl.abs(value) < float("inf")
        tl.store(not_finite, 1, tl.min(finite.to(tl.int32)) == 0)
    if len(CLAMP) > 0:
        value = clamp(value, CLAMP[0], CLAMP[1])
    tl.store(targets, value.to(target.dtype.element_ty), valid)


def rearrange(operator: Rearrange, launch: Launch) -> None:
    """Views both tensors with one dimension for each axis of the pattern, in the same order, and copies."""
    x, y = launch.inputs["x"], launch.outputs["y"]
    sizes = {axis: evaluate(size, launch.sizes) for axis, size in zip(operator.axes, operator.sizes, strict=True)}
    source_strides = _axis_strides(x, operator.source, sizes)
    target_strides = _axis_strides(y, operator.target, sizes)

    # The target's channels are adjacent in memory, so their axes go last and become the kernel's columns.
    dimensions = [dimension.split() for dimension in operator.target]
    column_axes = dimensions.pop(1 if operator.makes_frames else -1)
    row_axes = [axis for dimension in dimensions for axis in dimension]
    if column_axes and source_strides.get(column_axes[-1]) == 1 and sizes[column_axes[-1]] % 8 == 0:
        # The last one is adjacent in the source too. By itself, it moves 16 bytes at a time.
        row_axes, column_axes = row_axes + column_axes[:-1], column_axes[-1:]
    mean_axes = [axis for axis in source_strides if axis not in target_strides]
    target_axes = row_axes + column_axes
    source_axes = target_axes + mean_axes

    # Along an axis that the source lacks, a stride of 0 repeats it.
    source = x.as_strided([sizes[axis] for axis in source_axes], [source_strides.get(axis, 0) for axis in source_axes])
    target = y.as_strided([sizes[axis] for axis in target_axes], [target_strides[axis] for axis in target_axes])
    _launch(target, source, column_axes=len(column_axes))


def copy(target: Tensor, source: Tensor) -> None:
    """Does what `target.copy_(source)` does. The target's channels become the kernel's columns."""
    is_channels_last = target.ndim == 4 and target.stride(-1) != 1
    if is_channels_last:
        target, source = target.movedim(1, -1), source.movedim(1, -1)
    _launch(target, source, column_axes=1 if target.ndim > 0 else 0)


def dense(x: Tensor, channels_last: bool = True) -> Tensor:
    """Returns `x` aligned and with no gaps, as the other kernels need it. Their own outputs need no copy for that."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if x.is_contiguous(memory_format=layout) and x.data_ptr() % 16 == 0:
        return x
    packed = empty(x.shape, x.dtype, x.device, channels_last)
    copy(packed, x)
    return packed


def store_result(result: Tensor, band: Tensor, bounds: tuple[float, float] | None, not_finite: Tensor) -> None:
    """Does the work of `Backend.write_result` in one launch. Both tensors are (T, B, C, H, W)."""
    _launch(result.movedim(2, -1), band.movedim(2, -1), column_axes=1, bounds=bounds or (), not_finite=not_finite)


def _axis_strides(tensor: Tensor, dimensions: Sequence[str], sizes: dict[str, int]) -> dict[str, int]:
    """Returns the stride of each axis of a pattern. `dimensions` names the axes in each of the tensor's, as "h dy"."""
    strides = {}
    for dimension, stride in zip(dimensions, tensor.stride(), strict=True):
        for axis in reversed(dimension.split()):
            strides[axis] = stride
            stride *= sizes[axis]
    return strides


def _launch(
    target: Tensor, source: Tensor, column_axes: int, bounds: tuple[float, ...] = (), not_finite: Tensor | None = None
) -> None:
    """Launches the kernel. The source has the target's axes, and after them any that are to be averaged."""
    row_axes = target.ndim - column_axes
    mean_axes = source.ndim - target.ndim
    rows = math.prod(target.shape[:row_axes])
    columns = math.prod(target.shape[row_axes:])
    elements_per_mean = math.prod(source.shape[target.ndim :])
    target_strides = target.stride() + (0,) * mean_axes
    table = tuple(map(_table_row, source.shape, source.stride(), target_strides))
    block_columns = min(next_power_of_two(columns), _WIDEST_BLOCK)
    # A gather holds two addresses for each element, so it counts as four tensors.
    block_rows = grown_if_interpreted(blocks.rows_per_block(blocks.USUAL_SHAPE, block_columns, tensors=4), rows)
    # A chunk's result is planar, and its channels are adjacent only at some sizes, which must not specialise a kernel.
    may_align = not_finite is None
    run_kernel(
        copy_kernel,
        (ceil_div(rows, block_rows), ceil_div(columns, block_columns)),
        target.device,
        source=source,
        target=target,
        not_finite=not_finite,
        table=on_device(table, torch.int64, target.device),
        rows=rows,
        run=elements_per_mean,
        ROW_AXES=row_axes,
        COLUMN_AXES=column_axes,
        MEAN_AXES=mean_axes,
        COLUMNS=columns,
        SOURCE_ALIGNED=may_align and mean_axes == 0 and _has_aligned_rows(source, row_axes),
        TARGET_ALIGNED=may_align and _has_aligned_rows(target, row_axes),
        CLAMP=bounds,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )


def _has_aligned_rows(x: Tensor, row_axes: int) -> bool:
    """Whether a row's elements are adjacent, and every row starts at a multiple of 16 bytes."""
    if x.data_ptr() % 16 != 0:
        return False
    shape, strides = x.shape, x.stride()
    row_length = 1
    for axis in reversed(range(row_axes, x.ndim)):
        if strides[axis] != row_length:
            return False
        row_length *= shape[axis]
    row_strides = [strides[axis] for axis in range(row_axes) if shape[axis] > 1]
    return row_length % 8 == 0 and all(stride % 8 == 0 for stride in row_strides)  # 8 elements have 16 bytes or more
