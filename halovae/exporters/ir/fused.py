"""Puts fused operators into a graph, and defines their bodies. Those of Prologue and Epilogue have a module each.

A body is built from its operator and the shapes of its inputs alone.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

import torch

from halovae.bundle import operators
from halovae.bundle.operators import Operator
from halovae.exporters.ir import epilogue, modulate, prologue
from halovae.exporters.ir.arithmetic import mean_square, silu, sqrt_with_eps
from halovae.exporters.ir.dims import Dim, Shape, from_size, volume
from halovae.exporters.ir.graph import AxisRange, Body, Graph, Node, Value, needed_nodes
from halovae.exporters.ir.weights import InlineStore

Named: TypeAlias = dict[str, Value]  # an operator's inputs or outputs, by the names that it gives them
Signature: TypeAlias = tuple[tuple[str, torch.dtype, Shape], ...]


def signature(inputs: Named) -> Signature:
    """Returns all that a body depends on of its inputs."""
    return tuple((name, value.dtype, value.shape) for name, value in inputs.items())


def emit_fused(graph: Graph, operator: Operator, **inputs: Value | None) -> Named:
    """Appends a node that calls `operator`, and returns its outputs by name. Inputs that are None are left out."""
    node = Node(type(operator).__name__, inputs=[], outputs=[], attributes={}, layer=graph.layer)
    graph.nodes.append(node)
    return extend_fused(graph, node, operator, **inputs)


def extend_fused(graph: Graph, node: Node, operator: Operator, **more_inputs: Value | None) -> Named:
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
def _body(operator: Operator, parameters: Signature, dtype: torch.dtype, batch: Dim, planar: bool) -> Body:
    inputs = {name: Value(input_dtype, shape) for name, input_dtype, shape in parameters}
    source = inputs["like"] if "like" in inputs else next(iter(inputs.values()))
    graph = Graph(InlineStore(), dtype, batch=batch, planar=planar, source=source)
    define = _DEFINITIONS[type(operator)]
    outputs: Named = {}
    for name, value in define(graph, operator, inputs).items():
        # An ONNX function needs a value of its own for each output.
        is_taken = value in inputs.values() or value in outputs.values()
        outputs[name] = graph.unary("Identity", value) if is_taken else value
    return Body(inputs, needed_nodes(graph.nodes, outputs.values()), outputs)


def define_rearrange(graph: Graph, operator: operators.Rearrange, inputs: Named) -> Named:
    """Emits Reshape, Transpose, ReduceMean and Expand, with as few axes as the pattern allows."""
    sizes = {name: from_size(size) for name, size in zip(operator.axes, operator.sizes, strict=True)}

    def shape_of(groups: Sequence[Sequence[str]]) -> list[Dim]:
        return [volume(tuple(sizes[name] for name in group)) for group in groups]

    source_axes = " ".join(operator.source).split()
    target_axes = " ".join(operator.target).split()
    source_runs = _runs(source_axes, other_side=target_axes)
    target_runs = _runs(target_axes, other_side=source_axes)
    x = inputs["x"]
    if source_runs != target_runs:
        x = graph.reshape(x, shape_of(source_runs))

        # The runs that only the source has are averaged.
        kept = [run for run in source_runs if run in target_runs]
        averaged = [axis for axis, run in enumerate(source_runs) if run not in kept]
        if averaged:
            mean = graph.mean(graph.cast(x, graph.wide), averaged)
            x = graph.reshape(graph.cast(mean, x.dtype), shape_of(kept))

        x = graph.transpose(x, [kept.index(run) for run in target_runs if run in kept])

        # The runs that only the target has start with length 1, and are repeated.
        x = graph.reshape(x, shape_of([run if run in kept else () for run in target_runs]))
        x = graph.expand(x, shape_of(target_runs))
    return {"y": graph.reshape(x, shape_of([group.split() for group in operator.target]))}


def _runs(axes: list[str], other_side: list[str]) -> list[tuple[str, ...]]:
    """Groups `axes` into runs that are neighbours on the pattern's other side too, and so move as one axis.

    For "b c h w -> b h w c", the left side's runs are (b), (c) and (h, w).
    """
    neighbours = set(pairwise(other_side))
    runs: list[tuple[str, ...]] = []
    previous = None
    for axis in axes:
        if (previous, axis) in neighbours:
            runs[-1] += (axis,)
        else:
            runs.append((axis,))
        previous = axis
    return runs


def _define_delay(graph: Graph, operator: operators.Delay, inputs: Named) -> Named:
    sources = graph.concat([inputs["past"], inputs["x"]], axis=0)
    count, new_frames = sources.shape[0], inputs["x"].shape[0]
    rate = new_frames // operator.steps

    def place(at_zero: int, steps: Value) -> Value:
        return graph.binary("Add", graph.binary("Mul", graph.reshape(steps, (1,)), -rate), at_zero)

    indices = graph.constant(torch.arange(count), graph.wide)
    indices = graph.binary("Max", indices, place(operator.first, inputs["step"]))
    indices = graph.binary("Min", indices, place(operator.last, inputs["flush"]))
    indices = graph.clamp(indices, 0, count - 1)  # both places may lie outside, and then no frame is the clip's
    y = graph.emit("Gather", [sources, graph.cast(indices, torch.int32)], sources.shape, axis=0)
    return {"y": y, "history": graph.slice_frames(y, new_frames, count)}


def _define_attention(graph: Graph, operator: operators.Attention, inputs: Named) -> Named:
    width = inputs["queries"].shape[-1]
    queries = graph.binary("Mul", inputs["queries"], width**-0.5)
    return {"y": _attend(graph, queries, inputs["keys"], inputs["values"])}


def _define_frame_attention(graph: Graph, operator: operators.FrameAttention, inputs: Named) -> Named:
    as_tokens = _store_as_tokens if operator.across_frames else _pixels_as_tokens
    keys = as_tokens(graph, inputs["keys"])
    queries = _pixels_as_tokens(graph, inputs["queries"])
    values = as_tokens(graph, inputs["values"]) if "values" in inputs else keys
    mixed = _attend(graph, queries, keys, values)
    return {"y": graph.reshape(graph.transpose(mixed, (0, 2, 1)), inputs["queries"].shape)}


def _pixels_as_tokens(graph: Graph, frames: Value) -> Value:
    count, channels, rows, columns = frames.shape
    # Reshaping first leaves the transpose next to the matrix product, which can absorb it. Otherwise TensorRT also
    # splits the softmax in two, and stores the exponentials in float32.
    return graph.transpose(graph.reshape(frames, (count, channels, rows * columns)), (0, 2, 1))


def _store_as_tokens(graph: Graph, store: Value) -> Value:
    frames, pixels, channels = store.shape
    return graph.reshape(store, (1, frames * pixels, channels))


def _attend(graph: Graph, queries: Value, keys: Value, values: Value) -> Value:
    """Attends over tensors of shape (..., tokens, width). The queries are already scaled.

    It emits MatMul, Softmax and MatMul, since TensorRT has no fused kernel for wide heads.
    """
    *leading_axes, token_axis, width_axis = range(len(keys.shape))
    scores = graph.matmul(queries, graph.transpose(keys, (*leading_axes, width_axis, token_axis)))
    weights = graph.unary("Softmax", graph.cast(scores, graph.wide), axis=-1)
    return graph.matmul(graph.cast(weights, graph.dtype), values)


def _define_linear(graph: Graph, operator: operators.Linear, inputs: Named) -> Named:
    y = graph.matmul(inputs["x"], inputs["weight"])
    if "bias" in inputs:
        y = graph.binary("Add", y, inputs["bias"])
    return {"y": y}


def _define_add_norm(graph: Graph, operator: operators.AddNorm, inputs: Named) -> Named:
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


def _define_rotary(graph: Graph, operator: operators.Rotary, inputs: Named) -> Named:
    x = graph.cast(inputs["x"], graph.wide)
    if operator.norm:
        x = _rms_normalised(graph, x, operator.eps)
    cos, sin = inputs["cos"], inputs["sin"]
    *leading, width = x.shape  # (batch, tokens, heads, width)
    pairs = cos.shape[-1]

    # Each pair is a complex number, which is multiplied by cos + i sin.
    turning = graph.slice(x, AxisRange(axis=3, start=0, stop=2 * pairs))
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
        pieces.append(graph.slice(x, AxisRange(axis=3, start=2 * pairs, stop=width)))
    dtype = graph.dtype if operator.norm else inputs["x"].dtype
    return {"y": graph.concat([graph.cast(piece, dtype) for piece in pieces], axis=3)}


def _define_gate(graph: Graph, operator: operators.Gate, inputs: Named) -> Named:
    product = graph.binary("Mul", inputs["x"], silu(graph, graph.cast(inputs["gate"], graph.wide)))
    return {"y": graph.cast(product, inputs["x"].dtype)}


def _rms_normalised(graph: Graph, x: Value, eps: float) -> Value:
    return graph.binary("Div", x, sqrt_with_eps(graph, mean_square(graph, x, axes=[-1]), eps))


# Each function emits an operator's body into a graph. It takes the inputs by name, and returns the outputs by name.
_DEFINITIONS: dict[type[Operator], Callable[[Graph, Any, Named], Named]] = {
    operators.Prologue: prologue.define,
    operators.Epilogue: epilogue.define,
    operators.Modulate: modulate.define,
    operators.Delay: _define_delay,
    operators.Rearrange: define_rearrange,
    operators.FrameAttention: _define_frame_attention,
    operators.Attention: _define_attention,
    operators.Linear: _define_linear,
    operators.AddNorm: _define_add_norm,
    operators.Rotary: _define_rotary,
    operators.Gate: _define_gate,
}
