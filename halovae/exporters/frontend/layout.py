"""Converts what moves, cuts, joins or repeats elements. Arguments are named as torch's are.

A function whose first argument is `shape` gets the shape of its result, as torch has worked it out.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from halovae._util.quantities import ceil_div
from halovae.exporters.frontend.arithmetic import add, filled, zeros_of_size
from halovae.exporters.frontend.sizes import BATCH, COLUMNS, ROWS, Size, quotient
from halovae.exporters.frontend.steps import Builder
from halovae.exporters.frontend.views import View, concatenated, copies, is_fixed


def view(shape: Sequence[Size], x: View, *options: Any) -> View:
    if any(isinstance(option, torch.dtype) for option in options):
        raise NotImplementedError("it reads the bits of its values as another type")
    return x.reshaped(shape)


def movedim(x: View, source: Sequence[int] | int, destination: Sequence[int] | int) -> View:
    sizes_in_order = torch.empty(tuple(range(1, x.ndim + 1)), device="meta")
    return x.permuted([size - 1 for size in sizes_in_order.movedim(source, destination).shape])  # type: ignore[arg-type]


def expand(shape: Sequence[Size], x: View, *options: Any, **named_options: Any) -> View:
    x = x.with_ndim(len(shape))
    for index, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        if old != new and isinstance(new, int):
            x = x.with_dimension(index, copies(new))
    return x if x.shape == tuple(shape) else add(zeros(x.step.builder, shape), x)


def zeros(builder: Builder, shape: Sequence[Size]) -> View:
    """Returns zeros that have the batch, the rows and the columns each in a dimension of its own."""
    places = [
        [index for index, size in enumerate(shape) if quotient(size, symbol)] for symbol in (BATCH, ROWS, COLUMNS)
    ]
    if sorted(map(len, places)) != [1, 1, 1] or len({index for (index,) in places}) != 3:
        raise NotImplementedError(f"it makes a tensor of the shape {tuple(shape)}")
    (batch,), (rows,), (columns,) = places
    frames = zeros_of_size(builder, shape[rows], shape[columns])
    of_frames = {batch: frames.dimensions[0], rows: frames.dimensions[2], columns: frames.dimensions[3]}
    return replace(frames, dimensions=tuple(of_frames.get(index) or copies(size) for index, size in enumerate(shape)))


def repeat(x: View, repeats: Sequence[int]) -> View:
    x = x.with_ndim(len(repeats))
    for index, count in enumerate(repeats):
        if count != 1:
            x.require_fixed(index, "repeats")
            x = x.with_dimension(index, copies(count) + x.dimensions[index])
    return x


def repeat_interleave(x: View, repeats: int, dim: int, output_size: Size | None = None) -> View:
    if not isinstance(repeats, int):
        raise NotImplementedError("it must repeat all elements equally often")
    return x.with_dimension(dim, x.dimensions[dim] + copies(repeats))


def part(shape: Sequence[Size], x: View, dim: int = 0, start: Size = None, end: Size = None, step: int = 1) -> View:
    dim %= x.ndim
    size, count = x.shape[dim], shape[dim]
    if size == count:
        return x
    if is_fixed(x.dimensions[dim]) and step == 1:
        first, _, _ = slice(start, end).indices(size)
        return x.narrowed(dim, first, first + count)
    start = start or 0
    if size != count * step or not isinstance(start, int) or not 0 <= start < step:
        raise NotImplementedError(
            "it cuts off some of the batch, the rows or the columns, and only a size that stays in proportion to the "
            "input's divides into bands"
        )
    runs = x.reshaped((*shape[: dim + 1], step, *shape[dim + 1 :]))
    return runs.narrowed(dim + 1, start, start + 1).reshaped(shape)


def select(shape: Sequence[Size], x: View, dim: int, index: int) -> View:
    index %= x.require_fixed(dim, "picks one of")
    return x.narrowed(dim, index, index + 1).reshaped(shape)


def split(x: View, sizes: Sequence[int] | int, dim: int = 0) -> list[View]:
    size = x.require_fixed(dim, "splits")
    borders = [*range(0, size, sizes), size] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    return [x.narrowed(dim, start, stop) for start, stop in pairwise(borders)]


def chunk(x: View, chunks: int, dim: int = 0) -> list[View]:
    return split(x, ceil_div(x.require_fixed(dim, "splits"), chunks), dim)


def unbind(x: View, dim: int = 0) -> list[View]:
    shape = [size for index, size in enumerate(x.shape) if index != dim % x.ndim]
    return [each.reshaped(shape) for each in split(x, 1, dim)]


def cat(tensors: Sequence[View | Tensor], dim: int = 0) -> View:
    parts = [x for x in tensors if isinstance(x, View)]
    if any(isinstance(x, Tensor) and x.numel() for x in tensors):
        raise NotImplementedError("it joins a constant to its input")
    return concatenated(parts, dim)


def stack(tensors: Sequence[View], dim: int = 0) -> View:
    dim %= tensors[0].ndim + 1
    return concatenated([x.reshaped((*x.shape[:dim], 1, *x.shape[dim:])) for x in tensors], dim)


def picked(x: View, dim: int, index: Tensor) -> View:
    """Converts `index_select` and a list as an index, such as the one that swaps red and blue."""
    size = x.require_fixed(dim, "picks some of")
    if not isinstance(index, Tensor) or index.ndim != 1 or index.dtype == torch.bool:
        raise NotImplementedError("an index must be a constant list of numbers")
    return concatenated([x.narrowed(dim, place % size, place % size + 1) for place in index.tolist()], dim)


def indexed(x: View, indices: Sequence[Tensor | None]) -> View:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not isinstance(x, View):
        raise NotImplementedError("an index must be a constant list of numbers, along one dimension")
    return picked(x, *given[0])


def flip(x: View, dims: Sequence[int]) -> View:
    for dim in dims:
        x = picked(x, dim, torch.arange(x.require_fixed(dim, "flips")).flip(0))
    return x


def channel_shuffle(x: View, groups: int) -> View:
    batch, count, *others = x.shape
    return x.reshaped((batch, groups, count // groups, *others)).transposed(1, 2).reshaped(x.shape)


# These come of work in place.


def copy(shape: Sequence[Size], x: View, src: View | Tensor, non_blocking: bool = False) -> View:
    return expand(shape, src) if isinstance(src, View) else add(filled(x, 0.0), src)


def slice_scatter(x: View, src: View, dim: int = 0, start: Size = None, end: Size = None, step: int = 1) -> View:
    if src.shape == x.shape:
        return src
    size = x.require_fixed(dim, "overwrites some of")
    if step != 1:
        raise NotImplementedError("it overwrites channels that are not neighbours")
    first, stop, _ = slice(start, end).indices(size)
    before, after = ([x.narrowed(dim, *ends)] if ends[0] < ends[1] else [] for ends in ((0, first), (stop, size)))
    return concatenated([*before, src, *after], dim)


def select_scatter(x: View, src: View, dim: int, index: int) -> View:
    index %= x.require_fixed(dim, "overwrites one of")
    return slice_scatter(x, stack([src], dim), dim, index, index + 1)
