"""Lowers sums and statistics of frames. They join the Epilogue that makes their input, to save a pass over memory."""

from msgspec import structs

from halovae.bundle.operators import Epilogue
from halovae.exporters.ir.arithmetic import identity
from halovae.exporters.ir.fused import emit_fused, extend_fused
from halovae.exporters.ir.graph import Graph, Value


def add_frames(graph: Graph, a: Value, b: Value) -> Value:
    """Returns the sum of two tensors of frames that have the same shape and type."""
    for y, residual in ((b, a), (a, b)):
        node = graph.producer(y)
        if node is not None and isinstance(node.operator, Epilogue) and "residual" not in node.named_inputs:
            # The old node stays for whatever else reads its result, and is dropped if nothing does.
            without_moments = structs.replace(node.operator, groups=0)
            return emit_fused(graph, without_moments, **node.named_inputs, residual=residual)["y"]
    return emit_fused(graph, _copying_epilogue(graph, b), product0=b, residual=a)["y"]


def with_moments(graph: Graph, x: Value, groups: int) -> tuple[Value, Value]:
    """Returns `x` or a copy of it, and the mean and variance of its groups within this band."""
    node = graph.producer(x)
    if node is not None and isinstance(node.operator, Epilogue) and node.operator.groups == 0:
        outputs = extend_fused(graph, node, structs.replace(node.operator, groups=groups))
    else:
        outputs = emit_fused(graph, structs.replace(_copying_epilogue(graph, x), groups=groups), product0=x)
    return outputs["y"], outputs["moments"]


def _copying_epilogue(graph: Graph, x: Value) -> Epilogue:
    """Returns an Epilogue that passes `x` through unchanged."""
    count = graph.frame_count(x)
    return Epilogue(channels=x.shape[1], frames=(count,), mix=identity(count))
