"""Turns a graph's wide 3x3 convolutions into TiledFilters."""

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from halovae._util.quantities import next_power_of_two
from halovae.bundle.graphs import attributes_of
from halovae.bundle.operators import Epilogue, Prologue
from halovae.runtime.backends.triton import blocks
from halovae.runtime.backends.triton.graph import GraphStep, StageGraph, TiledFilter, compound_step
from halovae.runtime.backends.triton.repeats import most_repeats
from halovae.runtime.backends.triton.winograd import Widths, widths_of

WidthsTest: TypeAlias = Callable[[Widths], bool]

_FRAME_COUNTS = (1, 2, 4)  # of one repeat: a thread holds 16 pixels of each


def with_tiled_filters(graph: StageGraph, is_chosen: WidthsTest) -> StageGraph:
    for epilogue in list(graph.steps):
        if plain_steps := _wide_filter_that_ends_with(epilogue, graph, is_chosen):
            graph = graph.with_compound(_tiled_step(plain_steps))
    return graph


def _wide_filter_that_ends_with(epilogue: GraphStep, graph: StageGraph, is_chosen: WidthsTest) -> list[GraphStep]:
    """Returns a Prologue, its convolutions and `epilogue` if they can be one TiledFilter, and otherwise no steps."""
    if not isinstance(epilogue.operator, Epilogue) or not _suits_tiles(epilogue.operator):
        return []
    makers = [graph.maker(product) for product in epilogue.inputs[: len(epilogue.operator.frames)]]
    convolutions = [step for step in makers if step is not None and _is_tiled(step, is_chosen)]
    if len(convolutions) != len(makers):
        return []
    prologue = graph.maker(convolutions[0].inputs[0])
    if prologue is None or not isinstance(prologue.operator, Prologue):
        return []
    # Only a norm makes sure that float16 can hold the operands.
    operator = prologue.operator
    if operator.norm == "none" or operator.ones or any(taps != 1 for _, taps in operator.operands):
        return []

    operands = prologue.outputs[: len(operator.operands)]
    if operands != [step.inputs[0] for step in convolutions]:
        return []
    inner_values = operands + [step.outputs[0] for step in convolutions]
    if any(graph.maker_for_one_reader(value) is None for value in inner_values):
        return []
    if any(graph.readers(history) for history in prologue.outputs[len(operands) :]):
        return []  # the TiledFilter writes it later than the Prologue does
    return [prologue, *convolutions, epilogue]


def _suits_tiles(operator: Epilogue) -> bool:
    is_one_part_each = len(operator.mix[0]) == sum(operator.frames) and len(set(operator.frames)) == 1
    if operator.shuffle or not is_one_part_each or len(operator.mix) // most_repeats(operator) not in _FRAME_COUNTS:
        return False
    if operator.groups == 0:
        return True
    block_channels = min(next_power_of_two(operator.channels), blocks.FEWEST_THREADS)
    return block_channels % (operator.channels // operator.groups) == 0  # no group lies in two blocks


def _is_tiled(step: GraphStep, is_chosen: WidthsTest) -> bool:
    widths = widths_of(step.node)
    return widths is not None and is_chosen(widths) and attributes_of(step.node)["group"] == 1


def _tiled_step(plain_steps: list[GraphStep]) -> GraphStep:
    """Returns the step that stands for a Prologue, its convolutions and its Epilogue."""
    prologue, *convolutions, epilogue = plain_steps
    assert prologue.call is not None and isinstance(prologue.call.operator, Prologue)
    assert epilogue.call is not None and isinstance(epilogue.call.operator, Epilogue)
    inputs = dict(prologue.call.inputs)
    for index in range(len(convolutions)):
        inputs[f"filter{index}"], inputs[f"scale{index}"] = ir.Value(), ir.Value()
    inputs |= {name: value for name, value in epilogue.call.inputs.items() if not name.startswith("product")}

    outputs = {name: value for name, value in prologue.call.outputs.items() if name == "history"}
    outputs["y"] = epilogue.call.outputs["y"]
    if "moments" in epilogue.call.outputs:
        outputs["y_moments"] = epilogue.call.outputs["moments"]
    pad_rows, pad_columns, _, _ = attributes_of(convolutions[0].node)["pads"]
    operator = TiledFilter(prologue.call.operator, epilogue.call.operator, (pad_rows, pad_columns))
    return compound_step(operator, inputs, outputs, plain_steps)
