"""The body of Rearrange: Reshape, Transpose, ReduceMean and Expand, with as few axes as the pattern allows."""

from collections.abc import Mapping, Sequence

from halovae.bundle.operators import Rearrange
from halovae.exporters.ir.dims import Dim, from_size, volume
from halovae.exporters.ir.graph import Graph, Value


def define(graph: Graph, operator: Rearrange, inputs: Mapping[str, Value]) -> dict[str, Value]:
    sizes = dict(zip(operator.axes, map(from_size, operator.sizes), strict=True))
    source, target = (" ".join(side).split() for side in (operator.source, operator.target))

    def extents(groups: Sequence[Sequence[str]]) -> list[Dim]:
        return [volume(tuple(sizes[name] for name in group)) for group in groups]

    before, after = _runs(source, target), _runs(target, source)
    value = inputs["x"]
    if before != after:
        value = graph.reshape(value, extents(before))
        kept = [run for run in before if run in after]
        if averaged := [axis for axis, run in enumerate(before) if run not in after]:
            mean = graph.mean(graph.cast(value, graph.wide), *averaged)
            value = graph.reshape(graph.cast(mean, value.dtype), extents(kept))
        value = graph.transpose(value, *(kept.index(run) for run in after if run in kept))
        value = graph.reshape(value, extents([run if run in kept else () for run in after]))
        value = graph.expand(value, extents(after))
    return {"y": graph.reshape(value, extents([group.split() for group in operator.target]))}


def _runs(names: list[str], others: list[str]) -> list[tuple[str, ...]]:
    """`names` in runs of axes that are neighbours among `others` too, and so move as one."""
    merged: list[tuple[str, ...]] = []
    for name in names:
        if merged and name in others and others[: others.index(name)][-1:] == [merged[-1][-1]]:
            merged[-1] += (name,)
        else:
            merged.append((name,))
    return merged
