"""The bodies of the two attentions, as MatMul, Softmax, MatMul: TensorRT has no fused kernel for wide heads."""

from collections.abc import Mapping

from halovae.bundle.operators import Attention, FrameAttention
from halovae.exporters.ir.graph import Graph, Value


def define_on_tokens(graph: Graph, operator: Attention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    width = inputs["queries"].shape[-1]
    queries = graph.binary("Mul", inputs["queries"], width**-0.5)
    return {"y": _attend(graph, queries, inputs["keys"], inputs["values"])}


def define_on_frames(graph: Graph, operator: FrameAttention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    keys = _pixels_as_tokens(graph, inputs["keys"])
    queries = _pixels_as_tokens(graph, inputs["queries"])
    values = _pixels_as_tokens(graph, inputs["values"]) if "values" in inputs else keys
    mixed = _attend(graph, queries, keys, values)
    count, channels, rows, columns = inputs["queries"].shape
    channels_last = graph.reshape(mixed, (count, rows, columns, channels))
    return {"y": graph.channels_from_last(channels_last)}


def _pixels_as_tokens(graph: Graph, frames: Value) -> Value:
    count, channels, rows, columns = frames.shape
    return graph.reshape(graph.channels_to_last(frames), (count, rows * columns, channels))


def _attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Attends over tensors of shape (..., tokens, width). The queries are already scaled."""
    *leading_axes, token_axis, width_axis = range(len(keys.shape))
    scores = graph.matmul(queries, graph.transpose(keys, (*leading_axes, width_axis, token_axis)))
    weights = graph.unary("Softmax", graph.cast(scores, graph.wide), axis=-1)
    return graph.matmul(graph.cast(weights, graph.dtype), values)
