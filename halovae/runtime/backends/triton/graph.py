"""A stage's graph as this backend runs it: a list of steps, and what each does with memory. It needs no Triton.

A step may run a compound operator, which a pass has made of several of the graph's own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeAlias

import onnx_ir as ir

from halovae.bundle import operators
from halovae.bundle.graphs import FusedCall, FusedGraph, attributes_of, spec_of
from halovae.bundle.manifest import TensorSpec
from halovae.bundle.operators import Epilogue, Operator, Prologue, Rearrange

_VIEWS = ("Expand", "Reshape", "Slice", "Transpose")
_COPIES = ("Cast", "Concat", "Identity")
_OPERATORS_ON_FRAMES = (
    operators.Prologue,
    operators.Epilogue,
    operators.Modulate,
    operators.Delay,
    operators.FrameAttention,
)

StepKind: TypeAlias = Literal[
    "fills",  # it writes into outputs that it is given
    "makes",  # it is a torch operator that allocates its own output
    "view",  # its output is a view of its first input
    "sizes",  # its output is a Python list of sizes
]


class TiledFilter(Operator, frozen=True):
    """A Prologue, its 3x3 convolutions and their Epilogue, by Winograd's F(4x4, 3x3) in space.

    The Prologue's inputs, filter0, scale0, [filter1, ...], [bias], [residual]  ->  [history], y, [y_moments]

    Each filter and its scale are what `tiled_weights` makes of one convolution's weights.
    """

    prologue: Prologue
    epilogue: Epilogue
    pads: tuple[int, int]  # the rows and the columns of zeros that the convolutions add on each side


class ShortcutEpilogue(Epilogue, frozen=True, kw_only=True):
    """A Rearrange, and the Epilogue whose residual it makes. `residual` is the Rearrange's input."""

    shortcut: Rearrange


class EpilogueEdges(Operator, frozen=True):
    """An Epilogue on just the two outermost lines of a band, which are all that its neighbours need.

    The Epilogue's inputs  ->  y
    """

    epilogue: Epilogue
    axis: int  # that bands divide


class EpilogueAndPrologue(Operator, frozen=True):
    """An Epilogue, and the Prologue that reads its result. `x` is that result, and is written only if it is given.

    The inputs of both  ->  the Prologue's outputs
    """

    epilogue: Epilogue
    prologue: Prologue


@dataclass(eq=False)
class GraphStep:
    """One node of a stage's graph, or several that run as one of this backend's compound operators."""

    node: ir.Node  # of a compound, its last
    call: FusedCall | None  # None for a standard operator
    kind: StepKind
    channels_last: bool = False  # whether it fills outputs of four axes with their channels last
    plain_steps: tuple["GraphStep", ...] = ()  # those that a compound stands for
    fills_the_end_of: ir.Value | None = None  # the stage's output whose last frames are this step's only output

    @cached_property
    def inputs(self) -> list[ir.Value]:
        return list(filter(None, self.node.inputs) if self.call is None else self.call.inputs.values())

    @cached_property
    def outputs(self) -> list[ir.Value]:
        return list(self.node.outputs if self.call is None else self.call.outputs.values())

    @cached_property
    def output_specs(self) -> list[TensorSpec]:
        return [spec_of(value) for value in self.outputs]

    @property
    def operator(self) -> operators.Operator | None:
        return None if self.call is None else self.call.operator

    @property
    def tiled_filters(self) -> list[tuple[ir.Value, tuple[ir.Value, ir.Value]]]:
        """The weights of a TiledFilter's convolutions, each with the filter and the scale that it reads instead."""
        weights = [step.inputs[1] for step in self.plain_steps if step.call is None]
        inputs = {} if self.call is None else self.call.inputs
        return [(value, (inputs[f"filter{index}"], inputs[f"scale{index}"])) for index, value in enumerate(weights)]

    @cached_property
    def zero_channels(self) -> int:
        """The channels of zeros that a convolution adds to its operand and its filters, to make a multiple of 8.

        On an H200, cuDNN is up to four times as fast then. With fewer than 8 channels it gains nothing.
        """
        if self.kind != "makes" or self.node.op_type != "Conv" or attributes_of(self.node)["group"] != 1:
            return 0
        filters = self.inputs[1].const_value
        assert filters is not None
        channels = filters.shape.numpy()[1]
        return -channels % 8 if channels > 8 and filters.dtype.itemsize == 2 else 0

    def renamed(self, new: Mapping[ir.Value, ir.Value]) -> "GraphStep":
        """Returns the step of a fused operator, with some of its values replaced."""
        assert self.call is not None
        inputs = {name: new.get(value, value) for name, value in self.call.inputs.items()}
        outputs = {name: new.get(value, value) for name, value in self.call.outputs.items()}
        plain_steps = tuple(step.renamed(new) for step in self.plain_steps)
        return replace(self, call=replace(self.call, inputs=inputs, outputs=outputs), plain_steps=plain_steps)

    def fills_in_place(self, output: ir.Value) -> bool:
        """Whether the step writes this output straight into one of the stage's output buffers."""
        if self.fills_the_end_of is not None:
            return True
        if self.kind != "fills" or not output.is_graph_output():
            return False
        # A buffer of four axes always has its channels last, so the step must write that layout.
        return self.channels_last or len(spec_of(output).shape) != 4

    def allocates(self, output: ir.Value) -> bool:
        """Whether this output takes new memory."""
        if self.kind == "fills":
            return not self.fills_in_place(output)
        return self.kind == "makes"


@dataclass(frozen=True, eq=False)
class StageGraph:
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    steps: list[GraphStep]
    taken_over: list[ir.Value] = field(default_factory=list)  # inner tensors that the stage before has left to this one
    handed_over: list[ir.Value] = field(default_factory=list)  # those that this stage leaves to the next

    @property
    def constants(self) -> list[ir.Value]:
        """Those that the steps read as the file has them."""
        read = dict.fromkeys(value for step in self.steps for value in step.inputs)
        return [value for value in read if value.const_value is not None]

    @cached_property
    def ends_of_outputs(self) -> dict[ir.Value, ir.Value]:
        """The values that lie in the last frames of one of the stage's outputs, each with that output."""
        return {step.outputs[0]: step.fills_the_end_of for step in self.steps if step.fills_the_end_of is not None}

    @cached_property
    def last_uses(self) -> list[list[ir.Value]]:
        """For each step, its inputs and outputs that no later step or stage reads."""
        last_step = {value: index for index, step in enumerate(self.steps) for value in (*step.inputs, *step.outputs)}
        last_uses: list[list[ir.Value]] = [[] for _ in self.steps]
        for value, index in last_step.items():
            if value not in self.handed_over:
                last_uses[index].append(value)
        return last_uses

    def readers(self, value: ir.Value) -> list[GraphStep]:
        return [step for step in self.steps if value in step.inputs]

    def maker(self, value: ir.Value) -> GraphStep | None:
        return next((step for step in self.steps if value in step.outputs), None)

    def maker_for_one_reader(self, value: ir.Value) -> GraphStep | None:
        """Returns the step that makes a value, if it is read only once, and so need not be in memory."""
        reads = sum(step.inputs.count(value) for step in self.steps)
        return self.maker(value) if reads == 1 and not value.is_graph_output() else None

    def with_compound(self, compound: GraphStep) -> "StageGraph":
        """Returns the graph without the steps that a compound stands for. It takes the place of the last."""
        nodes = {step.node for step in compound.plain_steps[:-1]}
        steps = [compound if step.node is compound.node else step for step in self.steps if step.node not in nodes]
        return replace(self, steps=steps)


def read_stage_graph(path: Path) -> StageGraph:
    stored = FusedGraph(path)
    graph = stored.graph
    return StageGraph(list(graph.inputs), list(graph.outputs), [_step(node, stored.call_of(node)) for node in graph])


def compound_step(
    operator: operators.Operator, inputs: dict[str, ir.Value], outputs: dict[str, ir.Value], steps: Sequence[GraphStep]
) -> GraphStep:
    """Returns one step that stands for several, which may be compounds themselves."""
    plain_steps = [plain for step in steps for plain in step.plain_steps or [step]]
    last = plain_steps[-1]
    assert last.call is not None
    call = replace(last.call, operator=operator, inputs=inputs, outputs=outputs)
    return GraphStep(last.node, call, "fills", channels_last=True, plain_steps=tuple(plain_steps))


def _step(node: ir.Node, call: FusedCall | None) -> GraphStep:
    if call is not None:
        if isinstance(call.operator, operators.Attention):
            return GraphStep(node, call, "makes")
        if isinstance(call.operator, Rearrange):  # it may make frames or tokens, and either can have four axes
            return GraphStep(node, call, "fills", channels_last=call.operator.makes_frames)
        return GraphStep(node, call, "fills", channels_last=isinstance(call.operator, _OPERATORS_ON_FRAMES))
    if node.outputs[0].dtype == ir.DataType.INT64 and node.op_type != "ArgMax":
        return GraphStep(node, None, "sizes")
    if node.op_type in _COPIES or _is_pointwise_conv(node):
        return GraphStep(node, None, "fills", channels_last=True)
    if node.op_type in _VIEWS:
        return GraphStep(node, None, "view")
    return GraphStep(node, None, "makes")


def _is_pointwise_conv(node: ir.Node) -> bool:
    if node.op_type != "Conv":
        return False
    attributes = attributes_of(node)
    is_1x1 = all(size == 1 for size in attributes["kernel_shape"])
    has_unit_stride = all(stride == 1 for stride in attributes["strides"])
    return is_1x1 and has_unit_stride and attributes["group"] == 1
