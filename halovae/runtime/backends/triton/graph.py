"""A stage's graph as this backend runs it: a list of steps, and what each does with memory. It needs no Triton."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import onnx_ir as ir

from halovae.bundle import operators
from halovae.bundle.folder import Bundle
from halovae.bundle.graphs import FusedCall, attributes_of, fused_call, spec_of
from halovae.bundle.manifest import Stage, TensorSpec

_VIEWS = ("Expand", "Reshape", "Slice", "Transpose")
_COPIES = ("Cast", "Concat", "Identity")
_OPERATORS_ON_FRAMES = (operators.Prologue, operators.Epilogue, operators.FrameAttention)

StepKind: TypeAlias = Literal[
    "fills",  # it writes into outputs that it is given
    "makes",  # it is a torch operator that allocates its own output
    "view",  # its output is a view of its first input
    "sizes",  # its output is a Python list of sizes
]


@dataclass
class Step:
    """One node of a stage's graph."""

    node: ir.Node
    call: FusedCall | None  # None for a standard operator
    kind: StepKind
    output_specs: list[TensorSpec]
    channels_last: bool = False  # whether it fills outputs of four axes with their channels last
    last_uses: list[ir.Value] = field(default_factory=list)  # its inputs and outputs that no later step reads

    def fills_in_place(self, output: ir.Value) -> bool:
        """Whether the step writes this output straight into one of the stage's output buffers."""
        if self.kind != "fills" or not output.is_graph_output():
            return False
        # A buffer of four axes always has its channels last, so the step must write that layout.
        return self.channels_last or len(spec_of(output).shape) != 4

    def allocates(self, output: ir.Value) -> bool:
        """Whether this output takes new memory."""
        if self.kind == "fills":
            return not self.fills_in_place(output)
        return self.kind == "makes"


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
        self._by_file: dict[str, StageGraph] = {}

    def of(self, stage: Stage) -> StageGraph:
        if stage.graph not in self._by_file:
            self._by_file[stage.graph] = read_stage_graph(self.bundle.graph_alone(stage))
        return self._by_file[stage.graph]


def read_stage_graph(path: Path) -> StageGraph:
    model = ir.load(path)
    graph = model.graph
    steps = [_step(node, fused_call(model, node)) for node in graph]
    _note_last_uses(steps)
    return StageGraph(list(graph.inputs), list(graph.outputs), list(graph.initializers.values()), steps)


def _note_last_uses(steps: list[Step]) -> None:
    last_step: dict[ir.Value, Step] = {}
    for step in steps:
        for value in (*step.node.inputs, *step.node.outputs):
            if value is not None:
                last_step[value] = step
    for value, step in last_step.items():
        step.last_uses.append(value)


def _step(node: ir.Node, call: FusedCall | None) -> Step:
    specs = [spec_of(value) for value in node.outputs]
    if call is not None:
        if isinstance(call.operator, operators.Attention):
            return Step(node, call, "makes", specs)
        return Step(node, call, "fills", specs, channels_last=_makes_frames(call.operator))
    if specs[0].dtype == "int64":
        return Step(node, None, "sizes", specs)
    if node.op_type in _COPIES or _is_pointwise_conv(node):
        return Step(node, None, "fills", specs, channels_last=True)
    if node.op_type in _VIEWS:
        return Step(node, None, "view", specs)
    return Step(node, None, "makes", specs)


def _makes_frames(operator: operators.Operator) -> bool:
    """Whether the operator's result is frames and not tokens. Either can have four axes."""
    if isinstance(operator, operators.Rearrange):
        return operator.makes_frames
    return isinstance(operator, _OPERATORS_ON_FRAMES)


def _is_pointwise_conv(node: ir.Node) -> bool:
    if node.op_type != "Conv":
        return False
    attributes = attributes_of(node)
    is_1x1 = all(size == 1 for size in attributes["kernel_shape"])
    has_unit_stride = all(stride == 1 for stride in attributes["strides"])
    return is_1x1 and has_unit_stride and attributes["group"] == 1
