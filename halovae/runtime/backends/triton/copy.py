"""The kernel that moves data between any two layouts: for Rearrange, for joins and casts, and for the result.

Triton would specialise on the values in a tuple of sizes, so sizes and strides reach this kernel in a small table.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from halovae._util.arithmetic import ceil_div
from halovae.bundle.operators import Rearrange
from halovae.bundle.sizes import evaluate
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.common import Launch, clamp, empty, grown, start

Table: TypeAlias = tuple[tuple[int, int, int], ...]

_WIDEST_BLOCK = 256


@triton.jit
def _offsets(index: tl.tensor, table: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    """Where a flat index over some of the table's axes lies in the source and in the target."""
    in_source = (index * 0).to(tl.int64)
    in_target = in_source
    for axis in tl.static_range(FIRST + COUNT - 1, FIRST - 1, -1):
        size = tl.load(table + 3 * axis).to(tl.int32)
        position = (index % size).to(tl.int64)
        index = index // size
        in_source += position * tl.load(table + 3 * axis + 1)
        in_target += position * tl.load(table + 3 * axis + 2)
    return in_source, in_target


@triton.jit(do_not_specialize=["rows", "run"], do_not_specialize_on_alignment=["source", "target", "not_finite"])
def copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    not_finite: tl.tensor,
    table: tl.tensor,  # for each axis: its size, its stride in the source, and its stride in the target
    rows: tl.int32,
    run: tl.int32,  # elements that each result is the mean of
    ROW_AXES: tl.constexpr,
    COLUMN_AXES: tl.constexpr,
    MEAN_AXES: tl.constexpr,
    COLUMNS: tl.constexpr,
    SOURCE_ALIGNED: tl.constexpr,  # so that it can be read 16 bytes at a time
    TARGET_ALIGNED: tl.constexpr,
    CLAMP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    valid = (row < rows)[:, None] & (column < COLUMNS)[None, :]
    row_in_source, row_in_target = _offsets(row, table, 0, ROW_AXES)
    column_in_source, column_in_target = _offsets(column, table, ROW_AXES, COLUMN_AXES)
    source_rows, target_rows = source + row_in_source, target + row_in_target
    if SOURCE_ALIGNED:
        source_rows, column_in_source = tl.multiple_of(source_rows, 16), column
    if TARGET_ALIGNED:
        target_rows, column_in_target = tl.multiple_of(target_rows, 16), column
    sources = source_rows[:, None] + column_in_source[None, :]
    targets = target_rows[:, None] + column_in_target[None, :]

    value = tl.load(sources, valid, 0.0).to(tl.float32)
    if MEAN_AXES > 0:
        step = run * 0 + 1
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
    x, y = launch.inputs["x"], launch.outputs["y"]
    sizes = {axis: evaluate(size, launch.sizes) for axis, size in zip(operator.axes, operator.sizes, strict=True)}
    source_strides, target_strides = _strides(x, operator.source, sizes), _strides(y, operator.target, sizes)
    groups = [group.split() for group in operator.target]
    channels = groups.pop(1 if operator.makes_frames else -1)
    kept = [axis for group in (*groups, channels) for axis in group]
    read = [*kept, *(axis for axis in source_strides if axis not in target_strides)]
    source = x.as_strided([sizes[axis] for axis in read], [source_strides.get(axis, 0) for axis in read])
    target = y.as_strided([sizes[axis] for axis in kept], [target_strides[axis] for axis in kept])
    _launch(target, source, len(channels))


def copy(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, with the target's channels as the kernel's columns."""
    if target.ndim == 4 and target.stride(-1) != 1:
        target, source = target.movedim(1, -1), source.movedim(1, -1)
    _launch(target, source, column_axes=min(target.ndim, 1))


def dense(x: Tensor, channels_last: bool = True) -> Tensor:
    """`x` aligned and with no gaps, as the other kernels address it. What they made themselves already is."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    if x.is_contiguous(memory_format=layout) and x.data_ptr() % 16 == 0:
        return x
    packed = empty(x.shape, x.dtype, x.device, channels_last)
    copy(packed, x)
    return packed


def store_result(result: Tensor, band: Tensor, bounds: tuple[float, float] | None, not_finite: Tensor) -> None:
    """A chunk's last kernel. Both tensors are (T, B, C, H, W)."""
    _launch(result.movedim(2, -1), band.movedim(2, -1), 1, bounds or (), not_finite)


def _strides(tensor: Tensor, groups: Sequence[str], sizes: dict[str, int]) -> dict[str, int]:
    strides = {}
    for group, stride in zip(groups, tensor.stride(), strict=True):
        for axis in reversed(group.split()):
            strides[axis] = stride
            stride *= sizes[axis]
    return strides


def _launch(
    target: Tensor, source: Tensor, column_axes: int, bounds: tuple[float, ...] = (), not_finite: Tensor | None = None
) -> None:
    """The source has the target's axes, and after them any that are to be averaged."""
    row_axes, mean_axes = target.ndim - column_axes, source.ndim - target.ndim
    rows, columns = math.prod(target.shape[:row_axes]), math.prod(target.shape[row_axes:])
    table = tuple(zip(source.shape, source.stride(), (*target.stride(), *[0] * mean_axes), strict=True))
    block_columns = min(blocks.power_of_two(columns), _WIDEST_BLOCK)
    block_rows = grown(blocks.rows_per_block(block_columns, tensors=4))  # a gather holds two addresses per element
    may_align = not_finite is None  # the result is planar, and its channels are adjacent only by chance
    start(
        copy_kernel,
        (ceil_div(rows, block_rows), ceil_div(columns, block_columns)),
        target.device,
        source,
        target,
        not_finite,
        _on_device(table, target.device),
        rows,
        math.prod(source.shape[target.ndim :]),
        ROW_AXES=row_axes,
        COLUMN_AXES=column_axes,
        MEAN_AXES=mean_axes,
        COLUMNS=columns,
        SOURCE_ALIGNED=may_align and not mean_axes and _has_aligned_rows(source, row_axes),
        TARGET_ALIGNED=may_align and _has_aligned_rows(target, row_axes),
        CLAMP=bounds,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )


def _has_aligned_rows(x: Tensor, row_axes: int) -> bool:
    """Whether a row's elements are adjacent, and every row starts at a multiple of 16 bytes."""
    sizes, strides = x.shape[row_axes:], x.stride()[row_axes:]
    adjacent = all(stride == math.prod(sizes[axis + 1 :]) for axis, stride in enumerate(strides))
    steps = [stride for size, stride in zip(x.shape[:row_axes], x.stride(), strict=False) if size > 1]
    return adjacent and x.data_ptr() % 16 == 0 and all(step % 8 == 0 for step in (math.prod(sizes), *steps))


def _on_device(table: Table, device: torch.device) -> Tensor:
    return _uploaded(table, device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None)


@lru_cache(maxsize=4096)
def _uploaded(table: Table, device: torch.device, stream: int | None) -> Tensor:
    """The host must not wait for a stream that another rank can hold up. So the copy is ordered on one stream only."""
    return torch.tensor(table, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def release_tables() -> None:
    _uploaded.cache_clear()
