"""The bodies of a transformer's operators."""

from collections.abc import Mapping

from halovae.bundle.operators import AddNorm, Gate, Linear, Rotary
from halovae.exporters.ir.arithmetic import mean_square, silu, sqrt_with_eps
from halovae.exporters.ir.graph import Graph, Span, Value


def define_linear(graph: Graph, operator: Linear, inputs: Mapping[str, Value]) -> dict[str, Value]:
    y = graph.matmul(inputs["x"], inputs["weight"])
    if "bias" in inputs:
        y = graph.binary("Add", y, inputs["bias"])
    return {"y": y}


def define_add_norm(graph: Graph, operator: AddNorm, inputs: Mapping[str, Value]) -> dict[str, Value]:
    outputs = {}
    x = inputs["x"]
    if "branch" in inputs:
        x = graph.binary("Add", x, graph.binary("Mul", inputs["branch"], inputs["scale"]))
        outputs["total"] = x
    if operator.norm != "none":
        x = graph.cast(x, graph.wide)
        if operator.norm == "layer":
            x = graph.binary("Sub", x, graph.mean(x, axes=[-1]))
        x = _rms_normalised(graph, x, operator.eps)
        if "gamma" in inputs:
            x = graph.binary("Mul", x, inputs["gamma"])
        if "beta" in inputs:
            x = graph.binary("Add", x, inputs["beta"])
        outputs["y"] = graph.cast(x, graph.dtype)
    return outputs


def define_rotary(graph: Graph, operator: Rotary, inputs: Mapping[str, Value]) -> dict[str, Value]:
    x = graph.cast(inputs["x"], graph.wide)
    if operator.norm:
        x = _rms_normalised(graph, x, operator.eps)
    cos, sin = inputs["cos"], inputs["sin"]
    *leading, width = x.shape  # (batch, tokens, heads, width)
    pairs = cos.shape[-1]

    # Each pair is a complex number, which is multiplied by cos + i sin.
    turning = graph.slice(x, Span(axis=3, start=0, stop=2 * pairs))
    if operator.interleaved:
        real, imaginary = graph.split(graph.reshape(turning, (*leading, pairs, 2)), axis=4, count=2)
        real = graph.reshape(real, (*leading, pairs))
        imaginary = graph.reshape(imaginary, (*leading, pairs))
    else:
        real, imaginary = graph.split(turning, axis=3, count=2)
    pieces = [
        graph.binary("Sub", graph.binary("Mul", real, cos), graph.binary("Mul", imaginary, sin)),
        graph.binary("Add", graph.binary("Mul", real, sin), graph.binary("Mul", imaginary, cos)),
    ]
    if operator.interleaved:
        pairs_last = graph.concat([graph.reshape(piece, (*leading, pairs, 1)) for piece in pieces], axis=4)
        pieces = [graph.reshape(pairs_last, (*leading, 2 * pairs))]

    if width > 2 * pairs:  # the other channels pass through
        pieces.append(graph.slice(x, Span(axis=3, start=2 * pairs, stop=width)))
    dtype = graph.dtype if operator.norm else inputs["x"].dtype
    return {"y": graph.concat([graph.cast(piece, dtype) for piece in pieces], axis=3)}


def define_gate(graph: Graph, operator: Gate, inputs: Mapping[str, Value]) -> dict[str, Value]:
    product = graph.binary("Mul", inputs["x"], silu(graph, graph.cast(inputs["gate"], graph.wide)))
    return {"y": graph.cast(product, inputs["x"].dtype)}


def _rms_normalised(graph: Graph, x: Value, eps: float) -> Value:
    return graph.binary("Div", x, sqrt_with_eps(graph, mean_square(graph, x, axes=[-1]), eps))
