"""The bodies of the two attentions, as MatMul, Softmax, MatMul: TensorRT has no fused kernel for wide heads."""

from collections.abc import Mapping

from halovae.bundle.operators import Attention, FrameAttention
from halovae.exporters.ir.graph import Graph, Value


def define_on_tokens(graph: Graph, operator: Attention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    scaled = graph.binary("Mul", inputs["queries"], inputs["queries"].shape[-1] ** -0.5)
    return {"y": _attend(graph, scaled, inputs["keys"], inputs["values"])}


def define_on_frames(graph: Graph, operator: FrameAttention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    def tokens(frames: Value) -> Value:
        count, channels, rows, columns = frames.shape
        return graph.reshape(graph.transpose(frames, 0, 2, 3, 1), (count, rows * columns, channels))

    keys = tokens(inputs["keys"])
    mixed = _attend(graph, tokens(inputs["queries"]), keys, tokens(inputs["values"]) if "values" in inputs else keys)
    count, channels, rows, columns = inputs["queries"].shape
    return {"y": graph.transpose(graph.reshape(mixed, (count, rows, columns, channels)), 0, 3, 1, 2)}


def _attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Over (..., tokens, width). The queries are already scaled."""
    rank = len(keys.shape)
    scores = graph.matmul(queries, graph.transpose(keys, *range(rank - 2), rank - 1, rank - 2))
    weights = graph.unary("Softmax", graph.cast(scores, graph.wide), axis=-1)
    return graph.matmul(graph.cast(weights, graph.dtype), values)
