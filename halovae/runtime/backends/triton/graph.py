"""A stage's graph as this backend runs it: a list of steps, and what each does with memory. It needs no Triton."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from halovae.bundle import operators
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedCall, attributes_of, fused_call, spec_of
from halovae.bundle.manifest import Stage, TensorSpec

_VIEWS = ("Expand", "Reshape", "Slice", "Transpose")
_COPIES = ("Cast", "Concat", "Identity")
_ON_FRAMES = (operators.Prologue, operators.Epilogue, operators.FrameAttention)


@dataclass
class Step:
    """A step "fills" outputs that it is given, "makes" its own, is a "view" of its first input, or computes "sizes"."""

    node: ir.Node
    call: FusedCall | None
    kind: Literal["fills", "makes", "view", "sizes"]
    specs: list[TensorSpec]  # of the outputs
    channels_last: bool  # how it fills outputs of four axes
    spent: list[ir.Value] = field(default_factory=list)  # what no later step reads

    def fills_in_place(self, value: ir.Value) -> bool:
        """Whether this output goes straight into the stage's own, which has its channels last if it has four axes."""
        suits = self.channels_last or len(spec_of(value).shape) != 4
        return self.kind == "fills" and value.is_graph_output() and suits


@dataclass
class StageGraph:
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    constants: list[ir.Value]
    steps: list[Step]


class StageGraphs:
    """A bundle's graphs, each read when it is first asked for."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        self._read: dict[str, StageGraph] = {}

    def of(self, stage: Stage) -> StageGraph:
        if stage.graph not in self._read:
            self._read[stage.graph] = read_stage_graph(self.bundle.graph_alone(stage))
        return self._read[stage.graph]


def read_stage_graph(path: Path) -> StageGraph:
    model = ir.load(path)
    graph = model.graph
    steps = [_step(node, fused_call(model, node)) for node in graph]
    last_step = {
        value: step for step in steps for value in (*step.node.inputs, *step.node.outputs) if value is not None
    }
    for value, step in last_step.items():
        step.spent.append(value)
    return StageGraph(list(graph.inputs), list(graph.outputs), list(graph.initializers.values()), steps)


def _step(node: ir.Node, call: FusedCall | None) -> Step:
    specs = [spec_of(value) for value in node.outputs]
    if call is not None:
        operator = call.operator
        if isinstance(operator, operators.Attention):
            return Step(node, call, "makes", specs, False)
        on_frames = (
            operator.makes_frames if isinstance(operator, operators.Rearrange) else isinstance(operator, _ON_FRAMES)
        )
        return Step(node, call, "fills", specs, on_frames)
    if specs[0].dtype == "int64":
        return Step(node, None, "sizes", specs, False)
    if node.op_type in _COPIES or _is_pointwise_conv(node):
        return Step(node, None, "fills", specs, True)
    return Step(node, None, "view" if node.op_type in _VIEWS else "makes", specs, False)


def _is_pointwise_conv(node: ir.Node) -> bool:
    if node.op_type != "Conv":
        return False
    given = attributes_of(node)
    return {*given["kernel_shape"], *given["strides"], given["group"]} == {1}
