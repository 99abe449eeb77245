"""Runs a stage's steps in turn: a kernel for each fused operator, and torch for the products and the views."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle import operators
from halovae.bundle.graphs import FusedCall, spec_of
from halovae.bundle.manifest import Sizes
from halovae.runtime.backends.torch.operators import is_python_value, operator_for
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
from halovae.runtime.backends.triton.kernels import products
from halovae.runtime.backends.triton.kernels.add_norm import add_norm
from halovae.runtime.backends.triton.kernels.copy import copy, rearrange
from halovae.runtime.backends.triton.kernels.delay import delay
from halovae.runtime.backends.triton.kernels.epilogue import epilogue, epilogue_edges
from halovae.runtime.backends.triton.kernels.gate import gate
from halovae.runtime.backends.triton.kernels.launching import Launch, empty
from halovae.runtime.backends.triton.kernels.prologue import epilogue_and_prologue, prologue
from halovae.runtime.backends.triton.kernels.rotary import rotary
from halovae.runtime.backends.triton.kernels.tiled_filter import tiled_filter
from halovae.runtime.backends.triton.tile_weights import tiled_weights
from halovae.runtime.backends.tuning import UNTUNED, Tuning

Launcher: TypeAlias = Callable[[Any, Launch], None]  # it takes its own kind of operator
_FillingFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Sizes], None]  # inputs, then outputs
_Values: TypeAlias = dict[ir.Value, Any]  # a tensor, a list of sizes or a number for each value of a graph

# The fused operators that Triton kernels run.
KERNELS: dict[type[operators.Operator], Launcher] = {
    operators.Prologue: prologue,
    operators.Epilogue: epilogue,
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
    operators.Linear: products.linear,
    operators.FrameAttention: products.frame_attention,
}


def has_kernel(call: FusedCall) -> bool:
    return type(call.operator) in KERNELS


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
        for constant, made_of_it in graph.tiled_weights:
            self._constants.update(zip(made_of_it, weights.derived(constant, tiled_weights), strict=True))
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
            results = self._tensors_to_fill(output_buffers, sizes)
            self._function(inputs, results, sizes)
        else:
            results = [self._function(*inputs)]
        for value, result in zip(self.step.outputs, results, strict=True):
            values[value] = result
            if value in output_buffers and value not in self._filled_in_place:
                copy(output_buffers[value], result)

    def _tensors_to_fill(self, output_buffers: dict[ir.Value, Tensor], sizes: Sizes) -> list[Tensor]:
        tensors = []
        for value, spec in zip(self.step.outputs, self.step.output_specs, strict=True):
            if value in self._filled_in_place:
                tensors.append(output_buffers[value])
            else:
                dtype = getattr(torch, spec.dtype)
                tensors.append(empty(spec.resolve(sizes), dtype, self._device, self.step.channels_last))
        return tensors


def _returning_function(step: GraphStep) -> Callable[..., Any]:
    """Returns a function that takes the step's inputs one by one, and returns its output."""
    if step.call is not None:  # Attention is the one fused operator that makes its own output
        return functional.scaled_dot_product_attention
    reads_sizes = step.kind == "sizes" and step.node.op_type != "Shape"  # Shape makes sizes, but reads a tensor
    function, keywords = operator_for(step.node, on_sizes=reads_sizes)
    return partial(function, **keywords)


def _filling_function(step: GraphStep, tuning: Tuning) -> _FillingFunction:
    if step.call is not None:
        return fused_function(step.call, tuning)
    if step.node.op_type == "Conv":
        return lambda inputs, outputs, _: products.pointwise_conv(outputs[0], *inputs)
    if step.node.op_type == "Concat":
        axis = step.node.attributes["axis"].as_int()
        return lambda inputs, outputs, _: _concat(outputs[0], inputs, axis)
    return lambda inputs, outputs, _: copy(outputs[0], inputs[0])  # Cast or Identity


def _concat(y: Tensor, parts: Sequence[Tensor], axis: int) -> None:
    for target, part in zip(y.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        copy(target, part)
