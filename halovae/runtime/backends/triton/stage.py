"""Runs a stage's steps in turn: a kernel for each fused operator, and torch for the products and the views."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle import operators
from halovae.bundle.graphs import FusedCall, attributes_of, spec_of
from halovae.bundle.manifest import Sizes, TensorSpec
from halovae.bundle.operators import FrameAttention, Linear
from halovae.runtime.backends.torch.operators import conv, is_python_value, operator_for
from halovae.runtime.backends.torch.weights import DeviceWeights, read_tensor
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import (
    EpilogueAndPrologue,
    EpilogueEdges,
    GraphStep,
    ShortcutEpilogue,
    StageGraph,
    TiledFilter,
)
from halovae.runtime.backends.triton.kernels.add_norm import add_norm
from halovae.runtime.backends.triton.kernels.common import Launch, empty
from halovae.runtime.backends.triton.kernels.copy import copy, dense, rearrange
from halovae.runtime.backends.triton.kernels.delay import delay
from halovae.runtime.backends.triton.kernels.epilogue import epilogue, epilogue_edges
from halovae.runtime.backends.triton.kernels.gate import gate
from halovae.runtime.backends.triton.kernels.modulate import modulate
from halovae.runtime.backends.triton.kernels.prologue import epilogue_and_prologue, prologue
from halovae.runtime.backends.triton.kernels.rotary import rotary
from halovae.runtime.backends.triton.kernels.tiled_filter import tiled_filter
from halovae.runtime.backends.triton.winograd import tiled_weights
from halovae.runtime.backends.tuning import UNTUNED, Tuning

_MOST_ELEMENTS = 2**31 - 1  # of a matrix that cuBLAS gets


# The matrix products, which cuBLAS writes straight into their outputs


def linear(operator: Linear, launch: Launch) -> None:
    x = dense(launch.inputs["x"], channels_last=False)
    y = launch.outputs["y"]
    _multiply(y.view(-1, y.shape[-1]), x.view(-1, x.shape[-1]), launch.inputs["weight"], launch.inputs.get("bias"))


def pointwise_conv(y: Tensor, x: Tensor, filters: Tensor, bias: Tensor | None = None) -> None:
    """Computes a 1x1 convolution. With channels last, that is a matrix product with a row for each pixel."""
    x_rows = _as_pixels(dense(x)).flatten(0, 1)
    y_rows = _as_pixels(y).flatten(0, 1)
    count = _MOST_ELEMENTS // max(x.shape[1], y.shape[1]) // 8 * 8  # rows; a multiple of 8 keeps each piece aligned
    for some_y, some_x in zip(y_rows.split(count), x_rows.split(count), strict=True):
        _multiply(some_y, some_x, filters.flatten(1).T, bias)


def frame_attention(operator: FrameAttention, launch: Launch) -> None:
    """Computes attention with its scores in memory, some queries at a time. Flash attention takes no head this wide."""

    def as_tokens(x: Tensor) -> Tensor:
        return x.view(1, -1, x.shape[-1]) if operator.across_frames else _as_pixels(dense(x))

    queries, keys = _as_pixels(dense(launch.inputs["queries"])), as_tokens(launch.inputs["keys"])
    values = as_tokens(launch.inputs["values"]) if "values" in launch.inputs else keys
    y = _as_pixels(launch.outputs["y"])
    count = blocks.queries_at_once(keys.shape[1])
    for some_y, some_queries in zip(y.split(count, dim=1), queries.split(count, dim=1), strict=True):
        # The scores have no name, so they are freed before the next ones are made. Softmax sums in float32.
        torch.bmm(torch.bmm(some_queries, keys.mT).softmax(-1), values, out=some_y)


def _as_pixels(frames: Tensor) -> Tensor:
    """Returns a view of dense frames as (frames, pixels, channels)."""
    return frames.permute(0, 2, 3, 1).view(len(frames), -1, frames.shape[1])


def _multiply(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Writes `x @ weight + bias` into `y`."""
    if bias is None:
        torch.mm(x, weight, out=y)
    else:
        torch.addmm(bias, x, weight, out=y)  # cuBLASLt adds the bias as it writes


# Running the steps

Launcher: TypeAlias = Callable[[Any, Launch], None]  # it takes its own kind of operator
_FillingFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Sizes], None]  # inputs, then outputs
_Values: TypeAlias = dict[ir.Value, Any]  # a tensor, a list of sizes or a number for each value of a graph

# The fused operators that Triton kernels run.
KERNELS: dict[type[operators.Operator], Launcher] = {
    operators.Prologue: prologue,
    operators.Epilogue: epilogue,
    operators.Modulate: modulate,
    operators.Delay: delay,
    operators.Rearrange: rearrange,
    operators.AddNorm: add_norm,
    operators.Rotary: rotary,
    operators.Gate: gate,
    TiledFilter: tiled_filter,
    ShortcutEpilogue: epilogue,
    EpilogueEdges: epilogue_edges,
    EpilogueAndPrologue: epilogue_and_prologue,
}
# All fused operators that fill their outputs. That leaves Attention, which is torch's.
LAUNCHERS: dict[type[operators.Operator], Launcher] = {
    **KERNELS,
    operators.Linear: linear,
    operators.FrameAttention: frame_attention,
}


def fused_function(call: FusedCall, tuning: Tuning = UNTUNED) -> _FillingFunction:
    """Returns the function that launches a fused operator."""
    shapes = blocks.shapes_for(tuning)

    def launch(inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> None:
        named_inputs = dict(zip(call.inputs, inputs, strict=True))
        named_outputs = dict(zip(call.outputs, outputs, strict=True))
        LAUNCHERS[type(call.operator)](call.operator, Launch(named_inputs, named_outputs, sizes, shapes))

    return launch


class FusedStage:
    """The StageFunction of one graph. Inner tensors come from torch's allocator, and go back after their last use."""

    def __init__(
        self, graph: StageGraph, weights: DeviceWeights, device: torch.device, handover: list[Tensor], tuning: Tuning
    ) -> None:
        """All stages share `handover`, in which one leaves inner tensors to the next."""
        self._graph, self._handover = graph, handover
        self._constants: _Values = {}
        for value in graph.constants:
            constant = value.const_value
            assert constant is not None
            if is_python_value(constant):
                self._constants[value] = read_tensor(constant).tolist()
            else:
                self._constants[value] = weights.get(constant)
        for step in graph.steps:
            for value, made_of_it in step.tiled_filters:
                assert value.const_value is not None
                self._constants.update(zip(made_of_it, weights.get(value.const_value, tiled_weights), strict=True))
        self._runners = [_StepRunner(step, device, tuning) for step in graph.steps]

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        graph = self._graph
        values = self._constants | dict(zip(graph.inputs, inputs, strict=True))
        if graph.taken_over:
            values.update(zip(graph.taken_over, self._handover, strict=True))
        self._handover.clear()
        output_buffers = dict(zip(graph.outputs, outputs, strict=True))
        for value, output in graph.ends_of_outputs.items():
            output_buffers[value] = output_buffers[output][-spec_of(value).resolve(sizes)[0] :]
        for runner, last_uses in zip(self._runners, graph.last_uses, strict=True):
            runner.run(values, output_buffers, sizes)
            for value in last_uses:
                del values[value]
        self._handover += [values[value] for value in graph.handed_over]


class _StepRunner:
    """Runs one step. What is the same in every call is worked out once."""

    def __init__(self, step: GraphStep, device: torch.device, tuning: Tuning) -> None:
        self.step = step
        self._device = device
        self._filled_in_place = {value for value in step.outputs if step.fills_in_place(value)}
        self._function: Callable[..., Any]
        self._function = _filling_function(step, tuning) if step.kind == "fills" else _returning_function(step)

    def run(self, values: _Values, output_buffers: dict[ir.Value, Tensor], sizes: Sizes) -> None:
        """Adds the step's outputs to `values`. Those that are the stage's outputs also go into their buffers."""
        inputs = [values[value] for value in self.step.inputs]
        if self.step.kind == "fills":
            results = [
                output_buffers[value] if value in self._filled_in_place else self._new_tensor(spec, sizes)
                for value, spec in zip(self.step.outputs, self.step.output_specs, strict=True)
            ]
            self._function(inputs, results, sizes)
        else:
            results = [self._function(*inputs)]
        for value, result in zip(self.step.outputs, results, strict=True):
            values[value] = result
            if value in output_buffers and value not in self._filled_in_place:
                copy(output_buffers[value], result)

    def _new_tensor(self, spec: TensorSpec, sizes: Sizes) -> Tensor:
        return empty(spec.resolve(sizes), getattr(torch, spec.dtype), self._device, self.step.channels_last)


def _returning_function(step: GraphStep) -> Callable[..., Any]:
    """Returns a function that takes the step's inputs one by one, and returns its output."""
    if step.call is not None:  # Attention is the one fused operator that makes its own output
        return functional.scaled_dot_product_attention
    if step.zero_channels:
        return partial(_widened_conv, step.zero_channels, **attributes_of(step.node))
    reads_sizes = step.kind == "sizes" and step.node.op_type != "Shape"  # Shape makes sizes, but reads a tensor
    function, keywords = operator_for(step.node, on_sizes=reads_sizes)
    return partial(function, **keywords)


def _widened_conv(zero_channels: int, x: Tensor, filters: Tensor, *bias: Tensor, **attributes: Any) -> Tensor:
    pads = (0, 0, 0, 0, 0, zero_channels)
    return conv(functional.pad(x, pads), functional.pad(filters, pads), *bias, **attributes)


def _filling_function(step: GraphStep, tuning: Tuning) -> _FillingFunction:
    if step.call is not None:
        return fused_function(step.call, tuning)
    if step.node.op_type == "Conv":
        return lambda inputs, outputs, _: pointwise_conv(outputs[0], *inputs)
    if step.node.op_type == "Concat":
        axis = step.node.attributes["axis"].as_int()
        return lambda inputs, outputs, _: _concat(outputs[0], inputs, axis)
    return lambda inputs, outputs, _: copy(outputs[0], inputs[0])  # Cast or Identity


def _concat(y: Tensor, parts: Sequence[Tensor], axis: int) -> None:
    for target, part in zip(y.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        copy(target, part)
