"""einops patterns as Reshape, Transpose, ReduceMean and Expand, with as few axes as the pattern allows."""

import re

from halovae.exporters.dims import Dim, quotient, volume
from halovae.exporters.tracer import Traced, Tracer


def lower_pattern(tracer: Tracer, x: Traced, pattern: str, **given: Dim) -> Traced:
    """An axis named only on the left is averaged away; one named only on the right is repeated along."""
    graph = tracer.graph
    left, right = (_parse(side) for side in pattern.split("->"))
    sizes = dict(given)
    for group, extent in zip(left, x.shape, strict=True):
        for name in (name for name in group if name not in given):
            sizes[name] = quotient(extent, volume(tuple(given[other] for other in group if other != name)))
    source, target = ([name for group in _stored(side) for name in group if sizes[name] != 1] for side in (left, right))

    # Axes that are neighbours on both sides move as one.
    def runs(names: list[str], others: list[str]) -> list[tuple[str, ...]]:
        merged: list[tuple[str, ...]] = []
        for name in names:
            if merged and name in others and others[: others.index(name)][-1:] == [merged[-1][-1]]:
                merged[-1] += (name,)
            else:
                merged.append((name,))
        return merged

    def extents(groups: list[tuple[str, ...]]) -> list[Dim]:
        return [volume(tuple(sizes[name] for name in group)) for group in groups]

    before, after = runs(source, target), runs(target, source)
    value = tracer.settle(x)
    if before != after:
        value = graph.reshape(value, extents(before))
        kept = [run for run in before if run in after]
        if averaged := [axis for axis, run in enumerate(before) if run not in after]:
            mean = graph.mean(graph.cast(value, graph.wide), *averaged)
            value = graph.reshape(graph.cast(mean, value.dtype), extents(kept))
        value = graph.transpose(value, *(kept.index(run) for run in after if run in kept))
        value = graph.reshape(value, extents([run if run in kept else () for run in after]))
        value = graph.expand(value, extents(after))
    return Traced(tracer, graph.reshape(value, extents(_stored(right))), tuple(extents(right)))


def _parse(side: str) -> list[tuple[str, ...]]:
    groups = re.findall(r"\(([^)]*)\)|(\w+)", side)
    return [tuple(name for name in (inner or single).split() if name != "1") for inner, single in groups]


def _stored(groups: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The axes as the graph holds them: a clip's frames lead its batch."""
    if len(groups) != 5:
        return groups
    batch, channels, frames, rows, columns = groups
    return [frames + batch, channels, rows, columns]
