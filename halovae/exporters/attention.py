"""Attention as MatMul, Softmax, MatMul: TensorRT has no fused kernel for heads this wide."""

from torch import Tensor, nn

from halovae.exporters.graph import Graph, Value
from halovae.exporters.tracer import Traced, Tracer
from halovae.models.layers import FrameAttention


def attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Over (..., tokens, width). The queries are already scaled."""
    rank = len(keys.shape)
    scores = graph.matmul(queries, graph.transpose(keys, *range(rank - 2), rank - 1, rank - 2))
    weights = graph.unary("Softmax", graph.cast(scores, graph.wide), axis=-1)
    return graph.matmul(graph.cast(weights, graph.dtype), values)


def affine(layer: nn.Module, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    assert isinstance(layer, nn.Linear)
    return layer.weight.double() * scale, layer.bias.double() * scale


def attend_frames(
    graph: Graph, x: Value, keys: Value, values: Value, to_query: tuple[Tensor, Tensor], to_out: tuple[Tensor, Tensor]
) -> Value:
    """Attention of a band's pixels `x` on whole frames of keys and values, all (frames, C, rows, columns)."""

    def tokens(pixels: Value) -> Value:
        count, channels, rows, columns = pixels.shape
        return graph.reshape(graph.transpose(pixels, 0, 2, 3, 1), (count, rows * columns, channels))

    key_tokens = tokens(keys)
    value_tokens = key_tokens if values is keys else tokens(values)
    mixed = graph.linear(attend(graph, graph.linear(tokens(x), *to_query), key_tokens, value_tokens), *to_out)
    return graph.transpose(graph.reshape(mixed, (x.shape[0], *x.shape[2:], x.shape[1])), 0, 3, 1, 2)


def lower_frame_attention(tracer: Tracer, layer: FrameAttention, x: Traced) -> Traced:
    """Queries stay in their band. The stage is sliced, which bounds its score matrix."""
    graph, raw = tracer.graph, tracer.settle(x)
    normal = tracer.settle(layer.group_norm(tracer.clip(raw)))
    keys, values = (
        tracer.gathered(graph.conv(normal, weight[:, :, None, None], bias, 1, [0] * 4))
        for weight, bias in (affine(layer.to_k), affine(layer.to_v))
    )
    with tracer.sliced():
        mixed = attend_frames(
            graph, normal, keys, values, affine(layer.to_q, x.shape[1] ** -0.5), affine(layer.to_out[0])
        )
        return tracer.clip(graph.binary("Add", raw, mixed))
