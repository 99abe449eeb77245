"""Puts fused operators into a graph. A body is built from its operator and the shapes of its inputs alone."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from halovae.bundle import operators
from halovae.bundle.operators import Operator
from halovae.exporters.ir import attention, epilogue, prologue, rearrange, tokens
from halovae.exporters.ir.dims import Dim, Shape
from halovae.exporters.ir.graph import Body, Graph, Node, Value, needed_nodes
from halovae.exporters.ir.weights import InlineStore

_DEFINITIONS: dict[type[Operator], Callable[[Graph, Any, Mapping[str, Value]], dict[str, Value]]] = {
    operators.Prologue: prologue.define,
    operators.Epilogue: epilogue.define,
    operators.Rearrange: rearrange.define,
    operators.FrameAttention: attention.define_on_frames,
    operators.Attention: attention.define_on_tokens,
    operators.Linear: tokens.define_linear,
    operators.AddNorm: tokens.define_add_norm,
    operators.Rotary: tokens.define_rotary,
    operators.Gate: tokens.define_gate,
}


def emit_fused(graph: Graph, operator: Operator, **inputs: Value | None) -> dict[str, Value]:
    """Append a node that calls `operator`, and return its outputs by name. Inputs that are None are left out."""
    node = Node(type(operator).__name__, [], [], {}, graph.layer)
    graph.nodes.append(node)
    return extend_fused(graph, node, operator, **inputs)


def extend_fused(graph: Graph, node: Node, operator: Operator, **more: Value | None) -> dict[str, Value]:
    """Make `node` do more, with the same results as before and some new ones. `more` are constants."""
    inputs = node.named_inputs | {name: value for name, value in more.items() if value is not None}
    signature = tuple((name, value.dtype, value.shape) for name, value in inputs.items())
    body = _body(operator, signature, graph.dtype, graph.batch, graph.planar)
    outputs = {name: Value(value.dtype, value.shape) for name, value in body.outputs.items()} | node.named_outputs
    node.operator, node.body = operator, body
    node.inputs, node.outputs = list(inputs.values()), [outputs[name] for name in body.outputs]
    return outputs


@lru_cache(maxsize=1024)
def _body(
    operator: Operator,
    signature: tuple[tuple[str, torch.dtype, Shape], ...],
    dtype: torch.dtype,
    batch: Dim,
    planar: bool,
) -> Body:
    inputs = {name: Value(input_dtype, shape) for name, input_dtype, shape in signature}
    graph = Graph(InlineStore(), dtype, batch, planar)
    graph.source = inputs.get("like", inputs[signature[0][0]])
    outputs: dict[str, Value] = {}
    for name, value in _DEFINITIONS[type(operator)](graph, operator, inputs).items():
        taken = value in inputs.values() or value in outputs.values()  # each output of a function has its own name
        outputs[name] = graph.unary("Identity", value) if taken else value
    return Body(inputs, needed_nodes(graph.nodes, outputs.values()), outputs)
