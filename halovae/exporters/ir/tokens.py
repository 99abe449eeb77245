"""The bodies of a transformer's operators."""

from collections.abc import Mapping

from halovae.bundle.operators import AddNorm, Gate, Linear, Rotary
from halovae.exporters.ir.arithmetic import mean_square, root, silu
from halovae.exporters.ir.graph import Graph, Value


def define_linear(graph: Graph, operator: Linear, inputs: Mapping[str, Value]) -> dict[str, Value]:
    y = graph.matmul(inputs["x"], inputs["weight"])
    return {"y": graph.binary("Add", y, inputs["bias"]) if "bias" in inputs else y}


def define_add_norm(graph: Graph, operator: AddNorm, inputs: Mapping[str, Value]) -> dict[str, Value]:
    outputs, x = {}, inputs["x"]
    if "branch" in inputs:
        x = outputs["total"] = graph.binary("Add", x, graph.binary("Mul", inputs["branch"], inputs["scale"]))
    if operator.norm != "none":
        x = graph.cast(x, graph.wide)
        if operator.norm == "layer":
            x = graph.binary("Sub", x, graph.mean(x, -1))
        x = _unit_size(graph, x, operator.eps)
        if "gamma" in inputs:
            x = graph.binary("Mul", x, inputs["gamma"])
        if "beta" in inputs:
            x = graph.binary("Add", x, inputs["beta"])
        outputs["y"] = graph.cast(x, graph.dtype)
    return outputs


def define_rotary(graph: Graph, operator: Rotary, inputs: Mapping[str, Value]) -> dict[str, Value]:
    x, cos, sin = graph.cast(inputs["x"], graph.wide), inputs["cos"], inputs["sin"]
    if operator.norm:
        x = _unit_size(graph, x, operator.eps)
    *leading, width = x.shape
    pairs = cos.shape[-1]
    turning = graph.slice(x, (3, 0, 2 * pairs))
    if operator.interleaved:
        halves = graph.split(graph.reshape(turning, (*leading, pairs, 2)), 4, 2)
        a, b = (graph.reshape(half, (*leading, pairs)) for half in halves)
    else:
        a, b = graph.split(turning, 3, 2)
    pieces = [
        graph.binary("Sub", graph.binary("Mul", a, cos), graph.binary("Mul", b, sin)),
        graph.binary("Add", graph.binary("Mul", a, sin), graph.binary("Mul", b, cos)),
    ]
    if operator.interleaved:
        pairs_last = graph.concat([graph.reshape(piece, (*leading, pairs, 1)) for piece in pieces], 4)
        pieces = [graph.reshape(pairs_last, (*leading, 2 * pairs))]
    if width > 2 * pairs:
        pieces.append(graph.slice(x, (3, 2 * pairs, width)))
    dtype = graph.dtype if operator.norm else inputs["x"].dtype
    return {"y": graph.concat([graph.cast(piece, dtype) for piece in pieces], 3)}


def define_gate(graph: Graph, operator: Gate, inputs: Mapping[str, Value]) -> dict[str, Value]:
    product = graph.binary("Mul", inputs["x"], silu(graph, graph.cast(inputs["gate"], graph.wide)))
    return {"y": graph.cast(product, inputs["x"].dtype)}


def _unit_size(graph: Graph, x: Value, eps: float) -> Value:
    return graph.binary("Div", x, root(graph, mean_square(graph, x, -1), eps))
