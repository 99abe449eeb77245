"""Lowers einops patterns, slices and joins, and refuses those that would mix different bands or chunks."""

import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

import torch

from halovae.bundle.operators import Rearrange
from halovae.exporters.ir import dims
from halovae.exporters.ir.dims import Dim, Shape, as_size, quotient, resized, volume
from halovae.exporters.ir.fused import define_rearrange, emit_fused
from halovae.exporters.ir.graph import AxisRange
from halovae.exporters.trace.tracer import Traced, Tracer

# One side of a pattern. Each dimension has a group of axes, from the slowest to the fastest.
Side: TypeAlias = list[tuple[str, ...]]

_TIME_AXIS = 2  # of (B, C, T, H, W)
_STORED_AXES = {1: 1, 2: 0, 3: 2, 4: 3}  # from (B, C, T, H, W) to (T * B, C, H, W)


def lower_pattern(tracer: Tracer, x: Traced, pattern: str, **given: Dim) -> Traced:
    """Lowers a pattern. An axis named only on the left is averaged, and one named only on the right is repeated."""
    graph = tracer.graph
    left_text, right_text = pattern.split("->")
    left, right = _parse(left_text), _parse(right_text)
    sizes = _axis_sizes(left, x.shape, given)
    _check_local(tracer, left, right, sizes)

    sizes = {axis: size for axis, size in sizes.items() if size != 1}
    operator = Rearrange(
        axes=tuple(sizes),
        sizes=tuple(str(as_size(size)) for size in sizes.values()),
        source=_as_stored(left, sizes),
        target=_as_stored(right, sizes),
        makes_frames=_holds_frames(right),
    )
    value = tracer.apply_pending(x)
    if operator.source == operator.target:
        return Traced(tracer, value, x.shape)
    if x.holds_frames:
        value = emit_fused(graph, operator, x=value)["y"]
    elif operator.makes_frames:  # tokens have lost their rows and columns, which the graph's input still tells
        value = emit_fused(graph, operator, x=value, like=graph.source)["y"]
    else:  # among tokens a pattern is nearly always a view, which needs no kernel
        value = define_rearrange(graph, operator, {"x": value})["y"]
    return tracer.as_frames(value) if operator.makes_frames else tracer.as_tokens(value)


def _parse(text: str) -> Side:
    """Turns "b (t dt) 1" into [("b",), ("t", "dt"), ()]."""
    groups = re.findall(r"\([^)]*\)|\w+", text)
    return [tuple(axis for axis in group.strip("()").split() if axis != "1") for group in groups]


def _holds_frames(side: Side) -> bool:
    return len(side) == 5


def _axis_sizes(left: Side, shape: Shape, given: Mapping[str, Dim]) -> dict[str, Dim]:
    """Returns the size of every axis. In each group, the one that is not given takes what the others leave."""
    sizes = dict(given)
    for group, extent in zip(left, shape, strict=True):
        for axis in group:
            if axis not in given:
                others = tuple(given[other] for other in group if other != axis)
                sizes[axis] = quotient(extent, volume(others))
    return sizes


def _check_local(tracer: Tracer, left: Side, right: Side, sizes: Mapping[str, Dim]) -> None:
    """Refuses a pattern unless the axes that bands and chunks divide stay the slowest of their dimensions."""
    band_dimension = tracer.options.band_axis + 1  # the model's tensors have one more dimension than the graph's
    for axis, size in sizes.items():
        stays_in_place = axis == _slowest(left, band_dimension) and axis == _slowest(right, band_dimension)
        if not stays_in_place:
            tracer.check_local(size, "moves or averages")
    if tracer.options.chunked and _slowest(left, _TIME_AXIS) != _slowest(right, _TIME_AXIS):
        raise NotImplementedError("it moves or averages frames, and a chunk holds only some of them")


def _slowest(side: Side, dimension: int) -> str | None:
    """Returns the slowest axis in one dimension of (B, C, T, H, W). Tokens have no such dimension."""
    if not _holds_frames(side) or not side[dimension]:
        return None
    return side[dimension][0]


def _as_stored(side: Side, sizes: Mapping[str, Dim]) -> tuple[str, ...]:
    """Spells a side for the tensor as the graph stores it, without the axes that `sizes` leaves out."""
    if _holds_frames(side):
        batch, channels, time, rows, columns = side
        side = [time + batch, channels, rows, columns]
    return tuple(" ".join(axis for axis in group if axis in sizes) for group in side)


def lower_concat(tracer: Tracer, parts: Sequence[Traced], dim: int = 0) -> Traced:
    for part in parts:
        tracer.check_local(part.shape[dim], "joins tensors along their")
    values = [tracer.apply_pending(part) for part in parts if 0 not in part.shape]
    dtype = reduce(torch.promote_types, (value.dtype for value in values))
    values = [tracer.graph.cast(value, dtype) for value in values]
    return tracer.as_kind_of(parts[0], tracer.graph.concat(values, _stored_axis(parts[0], dim)))


def lower_slice(tracer: Tracer, x: Traced, index: Any) -> Traced:
    ranges = []
    shape = x.shape
    for axis, entry in enumerate(_entry_per_axis(index, rank=len(x.shape))):
        if not isinstance(entry, slice) or entry.step is not None:
            raise NotImplementedError(f"only slices without a step can be traced, got {entry!r}")
        if entry == slice(None):
            continue
        length = shape[axis]
        tracer.check_local(length, "slices")
        start = 0 if entry.start is None else _position(entry.start, length)
        stop = length if entry.stop is None else _position(entry.stop, length)
        shape = resized(shape, axis, stop - start)
        if x.holds_frames and axis == _TIME_AXIS:  # the graph stores a batch of entries for each frame
            start, stop = start * tracer.graph.batch, stop * tracer.graph.batch
        ranges.append(AxisRange(_stored_axis(x, axis), start, stop))
    return Traced(tracer, tracer.graph.slice(tracer.apply_pending(x), *ranges), shape)


def lower_drop_frames(tracer: Tracer, x: Traced, count: int) -> Traced:
    return lower_slice(tracer, x, (slice(None), slice(None), slice(count, None)))


def _entry_per_axis(index: Any, rank: int) -> list[Any]:
    """Returns an index as a list, with a leading `...` written out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if entries[0] is not Ellipsis:
        return entries
    last_entries = entries[1:]
    return [slice(None)] * (rank - len(last_entries)) + last_entries


def _position(bound: Dim, length: Dim) -> Dim:
    """Returns a slice's bound as counted from the start, and within the axis if its length is known."""
    if not isinstance(bound, int):
        return bound
    position = dims.dim(length + bound) if bound < 0 else bound
    if isinstance(length, int):
        return min(max(position, 0), length)
    return position


def _stored_axis(x: Traced, axis: int) -> int:
    """Returns the axis of the graph's tensor that holds this axis of the model's."""
    axis %= len(x.shape)
    if not x.holds_frames:
        return axis
    if axis == 0:
        raise NotImplementedError("frames (B, C, T, H, W) cannot be sliced or joined along their batch")
    return _STORED_AXES[axis]
