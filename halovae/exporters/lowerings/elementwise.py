"""Lowers torch's elementwise functions. Keyword arguments keep torch's names, since models may pass them by name."""

import torch
from torch import Tensor

from halovae.bundle.operators import Activation
from halovae.exporters.ir.graph import Value
from halovae.exporters.lowerings.residuals import add_frames
from halovae.exporters.lowerings.tokens import fused_gate, fused_scaled_sum
from halovae.exporters.trace.tracer import Traced, Tracer


def lower_activation(activation: Activation, tracer: Tracer, x: Traced) -> Traced:
    return x.then(activation=activation)


def lower_leaky_relu(tracer: Tracer, x: Traced, negative_slope: float = 0.01) -> Traced:
    return x.then(activation="leaky-relu", slope=float(negative_slope))


def lower_gelu(tracer: Tracer, x: Traced, approximate: str = "none") -> Traced:
    return x.then(activation="gelu-tanh" if approximate == "tanh" else "gelu")


def lower_clamp(tracer: Tracer, x: Traced, min: float | None = None, max: float | None = None) -> Traced:
    if not isinstance(min, int | float) or not isinstance(max, int | float):
        raise NotImplementedError("a clamp needs both of its bounds, as numbers")
    return x.then(clamp=(float(min), float(max)))


def lower_cast(tracer: Tracer, x: Traced, dtype: torch.dtype) -> Traced:
    return tracer.as_kind_of(x, tracer.graph.cast(tracer.apply_pending(x), dtype))


def lower_widen(tracer: Tracer, x: Traced) -> Traced:
    return lower_cast(tracer, x, tracer.graph.wide)


def lower_zeros_like(tracer: Tracer, x: Traced) -> Traced:
    return tracer.as_kind_of(x, tracer.graph.zeros(x.value.shape, x.dtype))


def lower_unary(op: str, tracer: Tracer, x: Traced) -> Traced:
    return tracer.as_kind_of(x, tracer.graph.unary(op, tracer.apply_pending(x)))


def lower_negation(tracer: Tracer, x: Traced) -> Traced:
    return lower_binary("Mul", tracer, x, -1.0)


def lower_binary(op: str, tracer: Tracer, x: Traced | Tensor | float, other: Traced | Tensor | float) -> Traced:
    graph = tracer.graph
    if not isinstance(x, Traced):
        assert isinstance(other, Traced)
        value = tracer.apply_pending(other)
        return tracer.as_kind_of(other, graph.binary(op, _constant_beside(other, x), value))
    if not isinstance(other, Traced):
        value = tracer.apply_pending(x)
        return tracer.as_kind_of(x, graph.binary(op, value, _constant_beside(x, other)))
    if x.holds_frames != other.holds_frames:
        raise NotImplementedError("frames (B, C, T, H, W) can be combined only with frames or with a constant")
    if x.holds_frames:
        return tracer.as_frames(_combine_frames(op, tracer, x, other))
    return tracer.as_tokens(_combine_tokens(op, tracer, x, other))


def _combine_frames(op: str, tracer: Tracer, x: Traced, other: Traced) -> Value:
    graph = tracer.graph
    a, b = tracer.apply_pending(x), tracer.apply_pending(other)
    if graph.batch != 1:  # frames and batch share an axis, along which ONNX cannot broadcast one frame
        if x.frame_count == 1:
            a = graph.concat([a] * other.frame_count, axis=0)
        if other.frame_count == 1:
            b = graph.concat([b] * x.frame_count, axis=0)
    if op == "Add" and a.shape == b.shape and a.dtype == b.dtype:
        return add_frames(graph, a, b)
    return graph.binary(op, a, b)


def _combine_tokens(op: str, tracer: Tracer, x: Traced, other: Traced) -> Value:
    if op == "Mul" and (product := fused_gate(tracer, x, other)) is not None:
        return product
    a, b = tracer.apply_pending(x), tracer.apply_pending(other)
    if op == "Add" and (total := fused_scaled_sum(tracer.graph, a, b)) is not None:
        return total
    return tracer.graph.binary(op, a, b)


def _constant_beside(x: Traced, constant: Tensor | float) -> Value:
    """Returns a constant with the type of `x`, in a shape that broadcasts against `x` as the graph stores it."""
    if x.holds_frames and isinstance(constant, Tensor):
        constant = _per_channel(constant)
    return x.tracer.graph.constant(constant, x.dtype)


def _per_channel(constant: Tensor) -> Tensor:
    """Reshapes a constant that broadcasts against (B, C, T, H, W) for the (T * B, C, H, W) that the graph stores."""
    missing_axes = 5 - constant.ndim
    batch, _, *time_and_space = (1,) * missing_axes + constant.shape
    if batch != 1 or any(size != 1 for size in time_and_space):
        raise NotImplementedError(
            f"a constant may differ only from channel to channel of (B, C, T, H, W), found {tuple(constant.shape)}"
        )
    return constant.reshape(-1, 1, 1)
