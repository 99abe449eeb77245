"""Lowers torch's elementwise functions, and the norms of frames.

Activations, clamps and norms become pending steps. Sums and statistics of frames join the Epilogue that makes their
input, to save a pass over memory. Keyword arguments keep torch's names, since models may pass them by name.
"""

from fractions import Fraction

import torch
from msgspec import structs
from torch import Tensor

from halovae.bundle.operators import Activation, Epilogue
from halovae.exporters.ir.arithmetic import identity
from halovae.exporters.ir.dims import dim
from halovae.exporters.ir.fused import emit_fused, extend_fused
from halovae.exporters.ir.graph import Graph, Value
from halovae.exporters.lowerings.tokens import fused_gate, fused_scaled_sum
from halovae.exporters.trace.tracer import Traced, Tracer
from halovae.models.nn.layers import GroupNorm, PixelNorm, PixelRMSNorm
from halovae.models.nn.pointwise import Codebook, PReLU


def lower_activation(activation: Activation, tracer: Tracer, x: Traced) -> Traced:
    return x.then(activation=activation)


def lower_leaky_relu(tracer: Tracer, x: Traced, negative_slope: float = 0.01) -> Traced:
    return x.then(activation="leaky-relu", slope=float(negative_slope))


def lower_prelu(tracer: Tracer, layer: PReLU, x: Traced) -> Traced:
    slopes = tracer.graph.constant(layer.slopes.view(-1, 1, 1), tracer.graph.wide)
    return x.then({"slopes": slopes}, activation="prelu")


def lower_gelu(tracer: Tracer, x: Traced, approximate: str = "none") -> Traced:
    return x.then(activation="gelu-tanh" if approximate == "tanh" else "gelu")


def lower_clamp(tracer: Tracer, x: Traced, min: float | None = None, max: float | None = None) -> Traced:
    if not isinstance(min, int | float) or not isinstance(max, int | float):
        raise NotImplementedError("a clamp needs both of its bounds, as numbers")
    return x.then(clamp=(float(min), float(max)))


def lower_at_least(tracer: Tracer, x: Traced, low: float) -> Traced:
    return lower_binary("Max", tracer, x, low)


def lower_channel_mean(tracer: Tracer, x: Traced, run: int) -> Traced:
    return _reduced_channels("ReduceMean", tracer, x, run)


def lower_channel_max(tracer: Tracer, x: Traced, run: int) -> Traced:
    return lower_cast(tracer, _reduced_channels("ReduceMax", tracer, x, run), x.dtype)


def _reduced_channels(op: str, tracer: Tracer, x: Traced, run: int) -> Traced:
    graph = tracer.graph
    wide = graph.cast(tracer.apply_pending(x), graph.wide)
    count, channels, rows, columns = wide.shape
    if run == channels:
        return tracer.as_frames(graph.reduce(op, wide, axes=[1]))
    runs = graph.reduce(op, graph.reshape(wide, (count, channels // run, run, rows, columns)), axes=[2])
    return tracer.as_frames(graph.reshape(runs, (count, channels // run, rows, columns)))


def lower_codebook(tracer: Tracer, layer: Codebook, x: Traced) -> Traced:
    """The nearest code c has the greatest 2 x.c - c.c. The stage is sliced, which bounds the table of those."""
    graph, codes = tracer.graph, layer.codes.double()
    band = tracer.apply_pending(x)
    count, channels, rows, columns = band.shape
    with tracer.sliced_stage():
        pixels = graph.reshape(graph.channels_to_last(graph.cast(band, graph.wide)), (count * rows * columns, channels))
        products = graph.matmul(pixels, graph.constant(2 * codes.T, graph.wide))
        scores = graph.binary("Sub", products, codes.square().sum(dim=1))
        nearest = graph.emit("ArgMax", [scores], scores.shape[:1], torch.int64, axis=1, keepdims=0)
        width = layer.entries.shape[1]
        entries = graph.emit("Gather", [graph.constant(layer.entries), nearest], (*nearest.shape, width), axis=0)
        y = graph.channels_from_last(graph.reshape(entries, (count, rows, columns, width)))
    return tracer.as_frames(y)


def lower_cast(tracer: Tracer, x: Traced, dtype: torch.dtype) -> Traced:
    return tracer.as_kind_of(x, tracer.graph.cast(tracer.apply_pending(x), dtype))


def lower_widen(tracer: Tracer, x: Traced) -> Traced:
    return lower_cast(tracer, x, tracer.graph.wide)


def lower_zeros_like(tracer: Tracer, x: Traced) -> Traced:
    return tracer.as_kind_of(x, tracer.graph.zeros(x.value.shape, x.dtype))


def lower_zeros(tracer: Tracer, like: Traced, scales: tuple[Fraction, Fraction]) -> Traced:
    count, _, rows, columns = like.value.shape
    shape = (count, 1, dim(rows * scales[0]), dim(columns * scales[1]))
    return tracer.as_frames(tracer.graph.zeros(shape, tracer.graph.dtype))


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
        return tracer.as_kind_of(x, graph.binary(op, tracer.apply_pending(x), _constant_beside(x, other)))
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


def lower_group_norm(tracer: Tracer, layer: GroupNorm, x: Traced) -> Traced:
    graph = tracer.graph
    raw, band_moments = with_moments(graph, tracer.apply_pending(x), layer.num_groups)
    inputs = {
        "moments": tracer.merged(band_moments),
        "gamma": graph.constant(layer.weight.view(layer.num_groups, -1), graph.wide),
        "beta": graph.constant(layer.bias.view(layer.num_groups, -1), graph.wide),
    }
    return tracer.as_frames(raw).then(inputs, norm="group", eps=layer.eps)


def lower_pixel_norm(tracer: Tracer, layer: PixelNorm, x: Traced) -> Traced:
    gamma = tracer.graph.constant(layer.gamma.view(-1, 1, 1), tracer.graph.wide)
    channels = x.shape[1]
    min_root_mean_square = layer.min_length * channels**-0.5
    return x.then({"gamma": gamma}, norm="pixel", eps=min_root_mean_square)


def lower_pixel_rms_norm(
    tracer: Tracer,
    layer: PixelRMSNorm,
    x: Traced,
    gain: Traced | Tensor | None = None,
    shift: Traced | Tensor | None = None,
) -> Traced:
    graph, inputs = tracer.graph, {}
    for name, factors in (("gamma", gain), ("beta", shift)):
        if factors is None:
            continue
        if tuple(factors.shape) != (1, x.shape[1]):
            raise ValueError(f"a gain or a shift must be (1, {x.shape[1]}), found {tuple(factors.shape)}")
        if isinstance(factors, Traced):
            inputs[name] = graph.cast(tracer.apply_pending(factors), graph.wide)
        else:
            inputs[name] = graph.constant(factors, graph.wide)
    return x.then(inputs, norm="rms", eps=layer.eps)


def add_frames(graph: Graph, a: Value, b: Value) -> Value:
    """Returns the sum of two tensors of frames that have the same shape and type."""
    for y, residual in ((b, a), (a, b)):
        node = graph.producer(y)
        if node is not None and isinstance(node.operator, Epilogue) and "residual" not in node.named_inputs:
            # The old node stays for whatever else reads its result, and is dropped if nothing does.
            without_moments = structs.replace(node.operator, groups=0)
            return emit_fused(graph, without_moments, **node.named_inputs, residual=residual)["y"]
    return emit_fused(graph, _copying_epilogue(graph, b), product0=b, residual=a)["y"]


def with_moments(graph: Graph, x: Value, groups: int) -> tuple[Value, Value]:
    """Returns `x` or a copy of it, and the mean and variance of its groups within this band."""
    node = graph.producer(x)
    if node is not None and isinstance(node.operator, Epilogue) and node.operator.groups == 0:
        outputs = extend_fused(graph, node, structs.replace(node.operator, groups=groups))
    else:
        outputs = emit_fused(graph, structs.replace(_copying_epilogue(graph, x), groups=groups), product0=x)
    return outputs["y"], outputs["moments"]


def _copying_epilogue(graph: Graph, x: Value) -> Epilogue:
    """Returns an Epilogue that passes `x` through unchanged."""
    count = graph.frame_count(x)
    return Epilogue(channels=x.shape[1], frames=(count,), mix=identity(count))
