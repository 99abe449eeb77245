"""Lowers what transformers call. The graph stores tensors of tokens just as the model shapes them."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from halovae.bundle.operators import AddNorm, Attention, Gate, Linear, Prologue, Rotary
from halovae.exporters.ir.dims import Dim, resized
from halovae.exporters.ir.fused import emit_fused, extend_fused
from halovae.exporters.ir.graph import AxisRange, Graph, Node, Value
from halovae.exporters.trace.tracer import Traced, Tracer

_MAX_CELLS = 1024  # along one axis of a tile
_ONLY_SILU = Prologue(activation="silu")
_SUM_WITHOUT_NORM = AddNorm()


def lower_linear(tracer: Tracer, x: Traced, weight: Tensor, bias: Tensor | None = None) -> Traced:
    graph = tracer.graph
    inputs = {"x": graph.cast(_tokens(x), graph.dtype), "weight": graph.constant(weight.T)}
    outputs = emit_fused(graph, Linear(), **inputs, bias=None if bias is None else graph.constant(bias))
    return tracer.as_tokens(outputs["y"])


def lower_norm(
    kind: Literal["layer", "rms"],
    tracer: Tracer,
    x: Traced,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float | None,
) -> Traced:
    graph = tracer.graph
    value = _tokens(x)
    if len(shape) != 1 or eps is None:
        raise NotImplementedError("a norm of tokens must be over their last axis alone, and state its eps")
    parameters = {}
    if weight is not None:
        # A norm with a gain begins a block. Only the residual stream is alive there, so a stage can end cheaply.
        tracer.end_stage_if_heavy()
        parameters["gamma"] = graph.constant(weight, graph.wide)
    if bias is not None:
        parameters["beta"] = graph.constant(bias, graph.wide)
    operator = AddNorm(norm=kind, eps=eps)
    node = graph.producer(value)
    if node is not None and node.operator == _SUM_WITHOUT_NORM:
        outputs = extend_fused(graph, node, operator, **parameters)
    else:
        outputs = emit_fused(graph, operator, x=value, **parameters)
    return tracer.as_tokens(outputs["y"])


def fused_scaled_sum(graph: Graph, stream: Value, scaled: Value) -> Value | None:
    """Emits `stream + scaled` as one operator, if both are wide and `scaled` is a branch times a factor per channel."""
    product = graph.producer(scaled)
    if product is None or product.op != "Mul" or stream.dtype != graph.wide or scaled.dtype != graph.wide:
        return None
    branch, scale = product.inputs
    if branch.shape != stream.shape or scale.shape != stream.shape[-1:]:
        return None
    widening = graph.producer(branch)
    if widening is not None and widening.op == "Cast":  # the operator widens its branch by itself
        (branch,) = widening.inputs
    return emit_fused(graph, _SUM_WITHOUT_NORM, x=stream, branch=branch, scale=scale)["total"]


def fused_gate(tracer: Tracer, a: Traced, b: Traced) -> Value | None:
    """Emits `a * b` as one operator, if either has a SiLU pending."""
    for x, gate in ((a, b), (b, a)):
        if gate.pending == _ONLY_SILU and x.shape == gate.shape and x.dtype == gate.dtype:
            return emit_fused(tracer.graph, Gate(), x=tracer.apply_pending(x), gate=gate.value)["y"]
    return None


def lower_rotary(tracer: Tracer, x: Traced, cos: Traced, sin: Traced, interleaved: bool) -> Traced:
    value = _tokens(x)
    operator = Rotary(interleaved=interleaved)
    match tracer.graph.producer(value):
        # An RMS norm that has no gain and no sum before it, and so has one input, moves into the operator.
        case Node(operator=AddNorm(norm="rms", eps=eps), inputs=[raw]):
            value, operator = raw, Rotary(interleaved=interleaved, norm=True, eps=eps)
    return tracer.as_tokens(emit_fused(tracer.graph, operator, x=value, cos=_tokens(cos), sin=_tokens(sin))["y"])


def lower_attention(tracer: Tracer, queries: Traced, keys: Traced, values: Traced) -> Traced:
    inputs = {"queries": _tokens(queries), "keys": _tokens(keys), "values": _tokens(values)}
    return tracer.as_tokens(emit_fused(tracer.graph, Attention(), **inputs)["y"])


def lower_append_rows(tracer: Tracer, x: Traced, rows: Tensor) -> Traced:
    graph = tracer.graph
    value = _tokens(x)
    row_axis = len(x.shape) - 2
    leading_ones = (1,) * row_axis
    constant = graph.constant(rows.view(leading_ones + rows.shape), value.dtype)
    repeated = graph.expand(constant, resized(x.shape, row_axis, len(rows)))
    return tracer.as_tokens(graph.concat([value, repeated], row_axis))


def lower_centred_angles(tracer: Tracer, like: Traced, count: Dim, rates: Sequence[float]) -> Traced:
    """Computes the centres as odd numbers / count - 1.

    The mean of the first n odd numbers is n, so the symbolic count never has to become a float.
    """
    graph = tracer.graph
    tracer.check_local(count, "numbers the")
    all_odd = graph.constant(torch.arange(1, 2 * _MAX_CELLS, 2)[:, None], graph.wide)
    odd = graph.slice(all_odd, AxisRange(axis=0, start=0, stop=count))
    centres = graph.binary("Sub", graph.binary("Div", odd, graph.mean(odd, axes=[0])), 1.0)
    return tracer.as_tokens(graph.binary("Mul", centres, torch.tensor(rates, dtype=torch.float64)))


def _tokens(x: Traced) -> Value:
    if x.holds_frames:
        raise NotImplementedError("it needs tokens, and a tensor of five axes holds frames (B, C, T, H, W)")
    return x.tracer.apply_pending(x)
