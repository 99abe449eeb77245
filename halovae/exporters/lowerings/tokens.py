"""Lowerings of what transformers call. Tensors of tokens are held just as the model shapes them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from halovae.bundle.operators import AddNorm, Attention, Gate, Linear, Prologue, Rotary
from halovae.exporters.ir.dims import Dim
from halovae.exporters.ir.fused import emit_fused, extend_fused
from halovae.exporters.ir.graph import Graph, Value, resized
from halovae.exporters.trace.tracer import Traced, Tracer

_MAX_CELLS = 1024  # along one axis of a tile


def lower_linear(tracer: Tracer, x: Traced, weight: Tensor, bias: Tensor | None = None) -> Traced:
    graph = tracer.graph
    value = graph.cast(_tokens(x), graph.dtype)
    parameters = {"weight": graph.constant(weight.T), "bias": None if bias is None else graph.constant(bias)}
    return tracer.tensor(emit_fused(graph, Linear(), x=value, **parameters)["y"])


def lower_norm(
    kind: Literal["layer", "rms"],
    tracer: Tracer,
    x: Traced,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float,
) -> Traced:
    graph, value = tracer.graph, _tokens(x)
    if len(shape) != 1 or eps is None:
        raise NotImplementedError("a norm of tokens must be over their last axis alone, and state its eps")
    if weight is not None:  # where a block begins, only the residual stream is alive
        tracer.cut_if_heavy()
    given = {"gamma": weight, "beta": bias}
    parameters = {name: graph.constant(tensor, graph.wide) for name, tensor in given.items() if tensor is not None}
    node = graph.producer(value)
    if node and node.operator == AddNorm():
        return tracer.tensor(extend_fused(graph, node, AddNorm(kind, eps), **parameters)["y"])
    return tracer.tensor(emit_fused(graph, AddNorm(kind, eps), x=value, **parameters)["y"])


def add_scaled(graph: Graph, stream: Value, scaled: Value) -> Value | None:
    """`stream + scaled` as one operator, if that adds a branch, times a factor per channel, to a wide stream."""
    node = graph.producer(scaled)
    if node is None or node.op != "Mul" or not stream.dtype == scaled.dtype == graph.wide:
        return None
    branch, scale = node.inputs
    if branch.shape != stream.shape or scale.shape != stream.shape[-1:]:
        return None
    if (widening := graph.producer(branch)) and widening.op == "Cast":
        (branch,) = widening.inputs
    return emit_fused(graph, AddNorm(), x=stream, branch=branch, scale=scale)["total"]


def gated(tracer: Tracer, a: Traced, b: Traced) -> Value | None:
    """`a * b` as one operator, if either is a SiLU that has not been applied yet."""
    for x, gate in ((a, b), (b, a)):
        if gate.pending == Prologue(activation="silu") and (x.shape, x.dtype) == (gate.shape, gate.dtype):
            return emit_fused(tracer.graph, Gate(), x=tracer.settle(x), gate=gate.value)["y"]
    return None


def lower_rotary(tracer: Tracer, x: Traced, cos: Traced, sin: Traced, interleaved: bool) -> Traced:
    graph, value, operator = tracer.graph, _tokens(x), Rotary(interleaved)
    node = graph.producer(value)
    if node and isinstance(node.operator, AddNorm) and node.operator.norm == "rms" and len(node.inputs) == 1:
        value, operator = node.inputs[0], Rotary(interleaved, norm=True, eps=node.operator.eps)
    return tracer.tensor(emit_fused(graph, operator, x=value, cos=_tokens(cos), sin=_tokens(sin))["y"])


def lower_attention(tracer: Tracer, queries: Traced, keys: Traced, values: Traced) -> Traced:
    inputs = {"queries": _tokens(queries), "keys": _tokens(keys), "values": _tokens(values)}
    return tracer.tensor(emit_fused(tracer.graph, Attention(), **inputs)["y"])


def lower_append_rows(tracer: Tracer, x: Traced, rows: Tensor) -> Traced:
    graph, value = tracer.graph, _tokens(x)
    constant = graph.constant(rows.view(*[1] * (len(x.shape) - 2), *rows.shape), value.dtype)
    return tracer.tensor(
        graph.concat([value, graph.expand(constant, resized(x.shape, -2, len(rows)))], len(x.shape) - 2)
    )


def lower_centred_angles(tracer: Tracer, like: Traced, count: Dim, rates: Sequence[float]) -> Traced:
    """The mean of the first n odd numbers is n, so the count never has to become a float."""
    graph = tracer.graph
    tracer.check_local(count, "numbers the")
    odd = graph.slice(graph.constant(torch.arange(1, 2 * _MAX_CELLS, 2)[:, None], graph.wide), (0, 0, count))
    centres = graph.binary("Sub", graph.binary("Div", odd, graph.mean(odd, 0)), 1.0)
    return tracer.tensor(graph.binary("Mul", centres, torch.tensor(rates, dtype=torch.float64)))


def _tokens(x: Traced) -> Value:
    if x.is_clip:
        raise NotImplementedError("it needs tokens, and a tensor of five axes is a clip (B, C, T, H, W)")
    return x.tracer.settle(x)
