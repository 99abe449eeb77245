"""The bodies of the two attentions, as MatMul, Softmax, MatMul: TensorRT has no fused kernel for wide heads."""

from collections.abc import Mapping

from halovae.bundle.operators import Attention, FrameAttention
from halovae.exporters.ir.graph import Graph, Value


def define_on_tokens(graph: Graph, operator: Attention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    width = inputs["queries"].shape[-1]
    queries = graph.binary("Mul", inputs["queries"], width**-0.5)
    return {"y": _attend(graph, queries, inputs["keys"], inputs["values"])}


def define_on_frames(graph: Graph, operator: FrameAttention, inputs: Mapping[str, Value]) -> dict[str, Value]:
    as_tokens = _store_as_tokens if operator.across_frames else _pixels_as_tokens
    keys = as_tokens(graph, inputs["keys"])
    queries = _pixels_as_tokens(graph, inputs["queries"])
    values = as_tokens(graph, inputs["values"]) if "values" in inputs else keys
    mixed = _attend(graph, queries, keys, values)
    return {"y": graph.reshape(graph.transpose(mixed, (0, 2, 1)), inputs["queries"].shape)}


def _pixels_as_tokens(graph: Graph, frames: Value) -> Value:
    count, channels, rows, columns = frames.shape
    # Reshaping first leaves the transpose next to the matrix product, which can absorb it.
    return graph.transpose(graph.reshape(frames, (count, channels, rows * columns)), (0, 2, 1))


def _store_as_tokens(graph: Graph, store: Value) -> Value:
    frames, pixels, channels = store.shape
    return graph.reshape(store, (1, frames * pixels, channels))


def _attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Attends over tensors of shape (..., tokens, width). The queries are already scaled."""
    *leading_axes, token_axis, width_axis = range(len(keys.shape))
    scores = graph.matmul(queries, graph.transpose(keys, (*leading_axes, width_axis, token_axis)))
    weights = graph.unary("Softmax", graph.cast(scores, graph.wide), axis=-1)
    return graph.matmul(graph.cast(weights, graph.dtype), values)
