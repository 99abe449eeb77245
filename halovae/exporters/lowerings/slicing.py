"""Lowers slices and joins, and refuses those along the axis that bands divide."""

from collections.abc import Sequence
from typing import Any

from halovae.exporters.ir import dims
from halovae.exporters.ir.dims import Dim, resized
from halovae.exporters.ir.graph import Span
from halovae.exporters.trace.tracer import Traced, Tracer

_TIME_AXIS = 2  # of (B, C, T, H, W)
_STORED_AXES = {1: 1, 2: 0, 3: 2, 4: 3}  # from (B, C, T, H, W) to (T * B, C, H, W)


def lower_concat(tracer: Tracer, parts: Sequence[Traced], dim: int = 0) -> Traced:
    for part in parts:
        tracer.check_local(part.shape[dim], "joins tensors along their")
    values = [tracer.apply_pending(part) for part in parts if 0 not in part.shape]
    return tracer.as_kind_of(parts[0], tracer.graph.concat(values, _stored_axis(parts[0], dim)))


def lower_slice(tracer: Tracer, x: Traced, index: Any) -> Traced:
    spans = []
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
        spans.append(Span(_stored_axis(x, axis), start, stop))
    return Traced(tracer, tracer.graph.slice(tracer.apply_pending(x), *spans), shape)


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
