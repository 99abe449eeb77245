"""Puts fused operators into a graph. A body is built from its operator and the shapes of its inputs alone."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from halovae.bundle import operators
from halovae.bundle.operators import Operator
from halovae.exporters.ir import bodies, epilogue, prologue
from halovae.exporters.ir.dims import Dim, Shape
from halovae.exporters.ir.graph import Body, Graph, Node, Value, needed_nodes
from halovae.exporters.ir.weights import InlineStore

# Each function emits an operator's body into a graph. It takes the inputs by name, and returns the outputs by name.
_DEFINITIONS: dict[type[Operator], Callable[[Graph, Any, Mapping[str, Value]], dict[str, Value]]] = {
    operators.Prologue: prologue.define,
    operators.Epilogue: epilogue.define,
    operators.Delay: bodies.define_delay,
    operators.Rearrange: bodies.define_rearrange,
    operators.FrameAttention: bodies.define_frame_attention,
    operators.Attention: bodies.define_attention,
    operators.Linear: bodies.define_linear,
    operators.AddNorm: bodies.define_add_norm,
    operators.Rotary: bodies.define_rotary,
    operators.Gate: bodies.define_gate,
}


class Parameter(NamedTuple):
    """All that a body depends on of one of its inputs."""

    name: str
    dtype: torch.dtype
    shape: Shape


def signature(inputs: Mapping[str, Value]) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, value.dtype, value.shape) for name, value in inputs.items())


def emit_fused(graph: Graph, operator: Operator, **inputs: Value | None) -> dict[str, Value]:
    """Appends a node that calls `operator`, and returns its outputs by name. Inputs that are None are left out."""
    node = Node(type(operator).__name__, inputs=[], outputs=[], attributes={}, layer=graph.layer)
    graph.nodes.append(node)
    return extend_fused(graph, node, operator, **inputs)


def extend_fused(graph: Graph, node: Node, operator: Operator, **more_inputs: Value | None) -> dict[str, Value]:
    """Gives `node` an operator that has the same outputs and some new ones, and returns them all by name.

    The node keeps its place in the graph, so `more_inputs` must exist before it, as constants do.
    """
    inputs = node.named_inputs | {name: value for name, value in more_inputs.items() if value is not None}
    body = _body(operator, signature(inputs), graph.dtype, graph.batch, graph.planar)
    outputs = {name: Value(value.dtype, value.shape) for name, value in body.outputs.items()}
    outputs.update(node.named_outputs)  # other nodes may read these already
    node.operator = operator
    node.body = body
    node.inputs = list(inputs.values())
    node.outputs = [outputs[name] for name in body.outputs]
    return outputs


@lru_cache(maxsize=1024)
def _body(operator: Operator, parameters: tuple[Parameter, ...], dtype: torch.dtype, batch: Dim, planar: bool) -> Body:
    inputs = {parameter.name: Value(parameter.dtype, parameter.shape) for parameter in parameters}
    source = inputs["like"] if "like" in inputs else inputs[parameters[0].name]
    graph = Graph(InlineStore(), dtype, batch=batch, planar=planar, source=source)
    define = _DEFINITIONS[type(operator)]
    outputs: dict[str, Value] = {}
    for name, value in define(graph, operator, inputs).items():
        # An ONNX function needs a value of its own for each output.
        is_taken = value in inputs.values() or value in outputs.values()
        outputs[name] = graph.unary("Identity", value) if is_taken else value
    return Body(inputs, needed_nodes(graph.nodes, outputs.values()), outputs)
