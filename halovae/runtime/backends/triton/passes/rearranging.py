"""Leaves as little to the copy kernel as it can.

Rearranges that follow each other become one. If that one only makes a residual, as the shortcuts around Wan 2.2's
levels do, the Epilogue that adds it does its work. One that makes frames of channels becomes an Epilogue, which can be
joined.
"""

from dataclasses import replace

from msgspec import structs

from halovae.bundle.graphs import spec_of
from halovae.bundle.operators import Delay, Epilogue, Matrix, Rearrange
from halovae.runtime.backends.triton import patterns
from halovae.runtime.backends.triton.graph import GraphStep, ShortcutEpilogue, StageGraph, compound_step

_LONGEST_MEAN = 8  # elements, each of which is a load in the Epilogue's code
_ONE_ITEM = {"h": 1, "w": 1, "full": 1, "n": 1, "t": 1}


def with_fewer_copies(graph: StageGraph) -> StageGraph:
    for step in list(graph.steps):
        compound = _after_a_rearrange(step, graph) or _with_a_shortcut(step, graph)
        if compound is not None:
            graph = graph.with_compound(compound)
    return replace(graph, steps=[_as_an_epilogue(step) or step for step in graph.steps])


def _pattern_of(step: GraphStep | None) -> Rearrange | None:
    """Returns the step's operator, if it rearranges frames into frames."""
    if step is None or not isinstance(step.operator, Rearrange):
        return None
    takes_frames = len(step.inputs) == 1  # tokens come with a second input
    return step.operator if step.operator.makes_frames and takes_frames else None


def _after_a_rearrange(second: GraphStep, graph: StageGraph) -> GraphStep | None:
    if (second_pattern := _pattern_of(second)) is None:
        return None
    first = graph.maker_for_one_reader(second.inputs[0])
    if first is None or (first_pattern := _pattern_of(first)) is None:
        return None
    both = patterns.composed(first_pattern, second_pattern)
    if both is None:
        return None
    return compound_step(both, {"x": first.inputs[0]}, {"y": second.outputs[0]}, [first, second])


def _with_a_shortcut(epilogue: GraphStep, graph: StageGraph) -> GraphStep | None:
    operator, call = epilogue.operator, epilogue.call
    if call is None or not isinstance(operator, Epilogue) or "residual" not in call.inputs:
        return None
    orders = [call.inputs]
    if _only_adds(operator):
        orders.append(call.inputs | {"product0": call.inputs["residual"], "residual": call.inputs["product0"]})
    for inputs in orders:
        rearrange = graph.maker_for_one_reader(inputs["residual"])
        pattern = _pattern_of(rearrange)
        if rearrange is None or pattern is None or not patterns.has_digits(pattern):
            continue
        if len(patterns.averaged_places(pattern)) <= _LONGEST_MEAN:
            both = ShortcutEpilogue(**structs.asdict(operator), shortcut=pattern)
            return compound_step(both, inputs | {"residual": rearrange.inputs[0]}, call.outputs, [rearrange, epilogue])
    return None


def _only_adds(operator: Epilogue) -> bool:
    """Whether its one product is as much a plain term of the result as its residual is."""
    frames = len(operator.mix)
    return operator.frames == (frames,) and operator.mix == _identity(frames) and not operator.shuffle


def _as_an_epilogue(step: GraphStep) -> GraphStep | None:
    pattern = _pattern_of(step)
    if pattern is None or not patterns.only_spreads_channels_over_frames(pattern):
        return None
    (x,), (y,) = step.inputs, step.outputs
    frames, _, _, _ = spec_of(x).resolve(_ONE_ITEM)
    new_frames, channels, _, _ = spec_of(y).resolve(_ONE_ITEM)
    return compound_step(Epilogue(channels, (frames,), _identity(new_frames)), {"product0": x}, {"y": y}, [step])


def _identity(size: int) -> Matrix:
    return tuple(tuple(float(row == column) for column in range(size)) for row in range(size))


def with_direct_delays(graph: StageGraph) -> StageGraph:
    """Has a step write its frames straight into the result of the Delay that reads them, which then copies none."""
    steps = list(graph.steps)
    for delay in graph.steps:
        if delay.call is None or not isinstance(delay.operator, Delay):
            continue
        y, maker = delay.call.outputs["y"], graph.maker_for_one_reader(delay.call.inputs["x"])
        has_aligned_frames = int(delay.output_specs[0].shape[1]) % 8 == 0
        if maker is None or not delay.fills_in_place(y) or not has_aligned_frames:
            continue
        if maker.kind == "fills" and maker.channels_last and len(maker.outputs) == 1:
            steps[steps.index(maker)] = replace(maker, fills_the_end_of=y)
    return replace(graph, steps=steps)
