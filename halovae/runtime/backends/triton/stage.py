"""Runs a stage's steps in turn: a kernel for each fused operator, and torch for the products and the views."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from halovae.bundle import operators
from halovae.bundle.graphs import FusedCall
from halovae.bundle.sizes import Sizes
from halovae.runtime.backends.torch.operators import is_python_value, operator_for
from halovae.runtime.backends.torch.weights import DeviceWeights, read_tensor
from halovae.runtime.backends.triton import products
from halovae.runtime.backends.triton.add_norm import add_norm
from halovae.runtime.backends.triton.common import Launch, empty
from halovae.runtime.backends.triton.copy import copy, rearrange
from halovae.runtime.backends.triton.epilogue import epilogue
from halovae.runtime.backends.triton.gate import gate
from halovae.runtime.backends.triton.graph import StageGraph, Step
from halovae.runtime.backends.triton.prologue import prologue
from halovae.runtime.backends.triton.rotary import rotary

Launcher: TypeAlias = Callable[[Any, Launch], None]

KERNELS: dict[type[operators.Operator], Launcher] = {
    operators.Prologue: prologue,
    operators.Epilogue: epilogue,
    operators.Rearrange: rearrange,
    operators.AddNorm: add_norm,
    operators.Rotary: rotary,
    operators.Gate: gate,
}
LAUNCHERS: dict[type[operators.Operator], Launcher] = {
    **KERNELS,
    operators.Linear: products.linear,
    operators.FrameAttention: products.frame_attention,
}


class FusedStage:
    """Inner tensors come from torch's allocator, and each goes back after its last use."""

    def __init__(self, graph: StageGraph, weights: DeviceWeights, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._constants: dict[ir.Value | None, Any] = {}
        for value in graph.constants:
            constant = value.const_value
            assert constant is not None
            self._constants[value] = (
                read_tensor(constant).tolist() if is_python_value(constant) else weights.get(constant)
            )
        self._steps = [_BoundStep(step) for step in graph.steps]

    def __call__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
        values = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        ports = dict(zip(self._graph.outputs, outputs, strict=True))
        for step in self._steps:
            step.run(values, ports, sizes, self._device)
            for value in step.spent:
                del values[value]


class _BoundStep:
    def __init__(self, step: Step) -> None:
        self.spent = step.spent
        self._step, self._inputs, self._outputs = step, step.node.inputs, step.node.outputs
        self._in_place = {value for value in self._outputs if step.fills_in_place(value)}
        self._function = _filling(step) if step.kind == "fills" else _returning(step)

    def run(
        self, values: dict[ir.Value | None, Any], ports: dict[ir.Value, Tensor], sizes: Sizes, device: torch.device
    ) -> None:
        step, inputs = self._step, [values[value] for value in self._inputs]
        if step.kind == "fills":
            results = [
                ports[value]
                if value in self._in_place
                else empty(spec.resolve(sizes), getattr(torch, spec.dtype), device, step.channels_last)
                for value, spec in zip(self._outputs, step.specs, strict=True)
            ]
            self._function(inputs, results, sizes)
        else:
            results = [self._function(*inputs)]
        for value, result in zip(self._outputs, results, strict=True):
            values[value] = result
            if value in ports and value not in self._in_place:
                copy(ports[value], result)


def _returning(step: Step) -> Callable[..., Any]:
    """A function of the step's inputs."""
    if step.call is not None:  # Attention is the one fused operator that makes its own output
        return functional.scaled_dot_product_attention
    function, keywords = operator_for(step.node, on_sizes=step.kind == "sizes" and step.node.op_type != "Shape")
    return partial(function, **keywords)


def _filling(step: Step) -> Callable[..., Any]:
    """A function of the step's inputs, its outputs and the symbols' values."""
    if step.call is not None:
        return partial(launch_fused, step.call)
    if step.node.op_type == "Conv":
        return lambda inputs, outputs, sizes: products.pointwise_conv(*outputs, *inputs)
    if step.node.op_type == "Concat":
        return partial(_join, step.node.attributes["axis"].as_int())
    return lambda inputs, outputs, sizes: copy(*outputs, *inputs)


def launch_fused(call: FusedCall, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> None:
    launch = Launch(dict(zip(call.inputs, inputs, strict=True)), dict(zip(call.outputs, outputs, strict=True)), sizes)
    LAUNCHERS[type(call.operator)](call.operator, launch)


def _join(axis: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], sizes: Sizes) -> None:
    (joined,) = outputs
    for target, part in zip(joined.split([part.shape[axis] for part in inputs], axis), inputs, strict=True):
        copy(target, part)
