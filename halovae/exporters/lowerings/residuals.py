"""Sums and statistics of clips. They join the Epilogue that makes their input, so they cost no pass of their own."""

from msgspec import structs

from halovae.bundle.operators import Epilogue
from halovae.exporters.ir.arithmetic import identity
from halovae.exporters.ir.fused import emit_fused, extend_fused
from halovae.exporters.ir.graph import Graph, Value


def add_clips(graph: Graph, a: Value, b: Value) -> Value:
    """The sum of two clips of one shape and type."""
    for y, residual in ((b, a), (a, b)):
        node = graph.producer(y)
        if node and isinstance(node.operator, Epilogue) and "residual" not in node.named_inputs:
            # The old node stays for whatever else reads its result, and is dropped if nothing does.
            operator = structs.replace(node.operator, groups=0)
            return emit_fused(graph, operator, **node.named_inputs, residual=residual)["y"]
    return emit_fused(graph, _unchanged(graph, b), product0=b, residual=a)["y"]


def with_moments(graph: Graph, x: Value, groups: int) -> tuple[Value, Value]:
    """`x` or a copy of it, and the mean and variance of its groups within this band."""
    node = graph.producer(x)
    if node and isinstance(node.operator, Epilogue) and not node.operator.groups:
        outputs = extend_fused(graph, node, structs.replace(node.operator, groups=groups))
    else:
        outputs = emit_fused(graph, structs.replace(_unchanged(graph, x), groups=groups), product0=x)
    return outputs["y"], outputs["moments"]


def _unchanged(graph: Graph, x: Value) -> Epilogue:
    return Epilogue(x.shape[1], (graph.count(x),), identity(graph.count(x)))
