"""Lowers einops patterns, and refuses those that would mix lines of different bands or frames of different chunks."""

import re
from collections.abc import Mapping
from typing import TypeAlias

from halovae.bundle.operators import Rearrange
from halovae.exporters.ir import rearrange
from halovae.exporters.ir.dims import Dim, Shape, as_size, quotient, volume
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.trace.tracer import Traced, Tracer

# One side of a pattern. Each dimension has a group of axes, from the slowest to the fastest.
Side: TypeAlias = list[tuple[str, ...]]

_TIME_DIMENSION = 2  # of (B, C, T, H, W)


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
        value = rearrange.define(graph, operator, {"x": value})["y"]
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
    if tracer.options.chunked and _slowest(left, _TIME_DIMENSION) != _slowest(right, _TIME_DIMENSION):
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
