"""Lowers einops patterns, and refuses those that would mix lines of different bands or frames of different chunks."""

import re
from typing import TypeAlias

from halovae.bundle.operators import Rearrange
from halovae.exporters.ir import rearrange
from halovae.exporters.ir.dims import Dim, as_size, quotient, volume
from halovae.exporters.ir.fused import emit_fused
from halovae.exporters.trace.tracer import Traced, Tracer

Groups: TypeAlias = list[tuple[str, ...]]  # for each dimension, its axes from the slowest to the fastest


def lower_pattern(tracer: Tracer, x: Traced, pattern: str, **given: Dim) -> Traced:
    """An axis named only on the left is averaged away; one named only on the right is repeated along."""
    graph = tracer.graph
    left, right = (_parse(side) for side in pattern.split("->"))
    sizes = dict(given)
    for group, extent in zip(left, x.shape, strict=True):
        for name in (name for name in group if name not in given):
            sizes[name] = quotient(extent, volume(tuple(given[other] for other in group if other != name)))
    _check_local(tracer, left, right, sizes)

    sizes = {name: size for name, size in sizes.items() if size != 1}
    source, target = (
        tuple(" ".join(name for name in group if name in sizes) for group in _stored(side)) for side in (left, right)
    )
    makes_clip = len(right) == 5
    operator = Rearrange(tuple(sizes), tuple(str(as_size(n)) for n in sizes.values()), source, target, makes_clip)
    value = tracer.settle(x)
    if source == target:
        return Traced(tracer, value, x.shape)
    if x.is_clip or makes_clip:
        value = emit_fused(graph, operator, x=value, like=None if x.is_clip else graph.source)["y"]
    else:  # among tokens a pattern is nearly always a view, which needs no kernel
        value = rearrange.define(graph, operator, {"x": value})["y"]
    return tracer.clip(value) if makes_clip else tracer.tensor(value)


def _check_local(tracer: Tracer, left: Groups, right: Groups, sizes: dict[str, Dim]) -> None:
    """Bands and chunks divide the slowest axis of a clip's lines and of its frames, so that must stay the slowest."""

    def slowest(groups: Groups, dimension: int) -> str | None:
        return groups[dimension][0] if len(groups) == 5 and groups[dimension] else None

    band_dimension = tracer.options.axis + 1
    for name, size in sizes.items():
        if not name == slowest(left, band_dimension) == slowest(right, band_dimension):
            tracer.check_local(size, "moves or averages")
    if tracer.options.chunked and slowest(left, 2) != slowest(right, 2):
        raise NotImplementedError("it moves or averages frames, and a chunk holds only some of them")


def _parse(side: str) -> Groups:
    groups = re.findall(r"\(([^)]*)\)|(\w+)", side)
    return [tuple(name for name in (inner or single).split() if name != "1") for inner, single in groups]


def _stored(groups: Groups) -> Groups:
    """The axes as the graph holds them: a clip's frames lead its batch."""
    if len(groups) != 5:
        return groups
    batch, channels, frames, rows, columns = groups
    return [frames + batch, channels, rows, columns]
