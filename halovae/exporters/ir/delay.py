"""The body of Delay."""

from collections.abc import Mapping

import torch

from halovae.bundle.operators import Delay
from halovae.exporters.ir.graph import Graph, Value


def define(graph: Graph, operator: Delay, inputs: Mapping[str, Value]) -> dict[str, Value]:
    sources = graph.concat([inputs["past"], inputs["x"]], axis=0)
    count, new_frames = sources.shape[0], inputs["x"].shape[0]
    rate = new_frames // operator.steps

    def place(at_zero: int, steps: Value) -> Value:
        return graph.binary("Add", graph.binary("Mul", graph.reshape(steps, (1,)), -rate), at_zero)

    indices = graph.constant(torch.arange(count), graph.wide)
    indices = graph.binary("Max", indices, place(operator.first, inputs["step"]))
    indices = graph.binary("Min", indices, place(operator.last, inputs["flush"]))
    indices = graph.clamp(indices, 0, count - 1)  # both places may lie outside, and then no frame is the clip's
    y = graph.emit("Gather", [sources, graph.cast(indices, torch.int32)], sources.shape, axis=0)
    return {"y": y, "history": graph.slice_frames(y, new_frames, count)}
