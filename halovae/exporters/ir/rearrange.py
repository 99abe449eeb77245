"""The body of Rearrange: Reshape, Transpose, ReduceMean and Expand, with as few axes as the pattern allows."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from halovae.bundle.operators import Rearrange
from halovae.exporters.ir.dims import Dim, from_size, volume
from halovae.exporters.ir.graph import Graph, Value


def define(graph: Graph, operator: Rearrange, inputs: Mapping[str, Value]) -> dict[str, Value]:
    sizes = {name: from_size(size) for name, size in zip(operator.axes, operator.sizes, strict=True)}

    def shape_of(groups: Sequence[Sequence[str]]) -> list[Dim]:
        return [volume(tuple(sizes[name] for name in group)) for group in groups]

    source_axes = " ".join(operator.source).split()
    target_axes = " ".join(operator.target).split()
    source_runs = _runs(source_axes, other_side=target_axes)
    target_runs = _runs(target_axes, other_side=source_axes)
    x = inputs["x"]
    if source_runs != target_runs:
        x = graph.reshape(x, shape_of(source_runs))

        # The runs that only the source has are averaged.
        kept = [run for run in source_runs if run in target_runs]
        averaged = [axis for axis, run in enumerate(source_runs) if run not in kept]
        if averaged:
            mean = graph.mean(graph.cast(x, graph.wide), averaged)
            x = graph.reshape(graph.cast(mean, x.dtype), shape_of(kept))

        x = graph.transpose(x, [kept.index(run) for run in target_runs if run in kept])

        # The runs that only the target has start with length 1, and are repeated.
        x = graph.reshape(x, shape_of([run if run in kept else () for run in target_runs]))
        x = graph.expand(x, shape_of(target_runs))
    return {"y": graph.reshape(x, shape_of([group.split() for group in operator.target]))}


def _runs(axes: list[str], other_side: list[str]) -> list[tuple[str, ...]]:
    """Groups `axes` into runs that are neighbours on the pattern's other side too, and so move as one axis.

    For "b c h w -> b h w c", the left side's runs are (b), (c) and (h, w).
    """
    neighbours = set(pairwise(other_side))
    runs: list[tuple[str, ...]] = []
    previous = None
    for axis in axes:
        if (previous, axis) in neighbours:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
        previous = axis
    return runs
