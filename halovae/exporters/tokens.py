"""Lowerings of what transformers call. Tensors of tokens are held just as the model shapes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halovae.exporters.attention import attend
from halovae.exporters.dims import Dim
from halovae.exporters.graph import resized
from halovae.exporters.norms import mean_square, root
from halovae.exporters.tracer import Traced, Tracer

_MAX_CELLS = 1024  # along one axis of a tile


def lower_linear(tracer: Tracer, x: Traced, weight: Tensor, bias: Tensor | None = None) -> Traced:
    return tracer.tensor(tracer.graph.linear(tracer.settle(x), weight, bias))


def lower_norm(
    centred: bool,
    tracer: Tracer,
    x: Traced,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
) -> Traced:
    """Layer norm, or RMS norm, over the last axis."""
    graph, value = tracer.graph, tracer.settle(x)
    if weight is not None:  # where a block begins, only the residual stream is alive
        tracer.cut_if_heavy()
    value = graph.cast(value, graph.wide)
    if centred:
        value = graph.binary("Sub", value, graph.mean(value, -1))
    value = graph.binary("Div", value, root(graph, mean_square(graph, value, -1), eps))
    for op, parameter in (("Mul", weight), ("Add", bias)):
        value = value if parameter is None else graph.binary(op, value, parameter)
    return tracer.tensor(graph.cast(value, graph.dtype))


def lower_attention(tracer: Tracer, queries: Traced, keys: Traced, values: Traced) -> Traced:
    scaled = tracer.graph.binary("Mul", tracer.settle(queries), queries.shape[-1] ** -0.5)
    return tracer.tensor(attend(tracer.graph, scaled, tracer.settle(keys), tracer.settle(values)))


def lower_append_rows(tracer: Tracer, x: Traced, rows: Tensor) -> Traced:
    graph, value = tracer.graph, tracer.settle(x)
    constant = graph.constant(rows.view(*[1] * (len(x.shape) - 2), *rows.shape), value.dtype)
    return tracer.tensor(
        graph.concat([value, graph.expand(constant, resized(x.shape, -2, len(rows)))], len(x.shape) - 2)
    )


def lower_centred_angles(tracer: Tracer, like: Traced, count: Dim, rates: Sequence[float]) -> Traced:
    """The mean of the first n odd numbers is n, so the count never has to become a float."""
    graph = tracer.graph
    odd = graph.slice(graph.constant(torch.arange(1, 2 * _MAX_CELLS, 2)[:, None], graph.wide), (0, 0, count))
    centres = graph.binary("Sub", graph.binary("Div", odd, graph.mean(odd, 0)), 1.0)
    return tracer.tensor(graph.binary("Mul", centres, torch.tensor(rates, dtype=torch.float64)))
