"""Has a step write its frames straight into the result of the Delay that reads them, which then need not copy them."""

from dataclasses import replace

from halovae.bundle.operators import Delay
from halovae.runtime.backends.triton.graph import StageGraph


def with_direct_delays(graph: StageGraph) -> StageGraph:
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
