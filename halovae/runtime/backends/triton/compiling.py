"""Compiles a part's kernels on several cores. Otherwise its first chunk would compile them one after another."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import onnx_ir as ir
import torch
import triton
from torch import Tensor

from halovae._util.collector import collector_paused
from halovae.bundle.graphs import spec_of
from halovae.bundle.manifest import Sizes
from halovae.runtime.backends.triton.graph import GraphStep, StageGraph
from halovae.runtime.backends.triton.kernels.common import empty
from halovae.runtime.backends.triton.stage import KERNELS, fused_function
from halovae.runtime.backends.triton.winograd import tiled_weights
from halovae.runtime.backends.tuning import Tuning

# No kernel depends on the sizes, but some are launched only for a band that has neighbours.
_OF_A_WHOLE_FRAME = {"h": 2, "w": 2, "full": 2, "n": 2, "t": 4}
_OF_A_BAND = _OF_A_WHOLE_FRAME | {"full": 4}


def compile_in_parallel(graphs: Iterable[StageGraph], tuning: Tuning, has_neighbours: bool) -> None:
    """Compiles the graphs' kernels. Those that Triton already has, in memory or on disk, cost next to nothing.

    A kernel that fails to compile raises at its first launch, which knows its name.
    """
    sizes = _OF_A_BAND if has_neighbours else _OF_A_WHOLE_FRAME
    # Before Python 3.11.8, two threads in `ast.parse` corrupt its state if the collector lets one overtake the other.
    with collector_paused():
        # After an interrupt, Triton leaves its asynchronous mode on in the context. So it gets a copy of ours.
        copy_context().run(_compile_graphs, graphs, sizes, tuning)


def _compile_graphs(graphs: Iterable[StageGraph], sizes: Sizes, tuning: Tuning) -> None:
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        for graph in graphs:
            for step in graph.steps:
                _compile_step(step, graph, sizes, tuning)


def _compile_step(step: GraphStep, graph: StageGraph, sizes: Sizes, tuning: Tuning) -> None:
    """Launches the step's kernels, if it has any, on the meta device. That compiles them and runs nothing."""
    if step.call is None or type(step.operator) not in KERNELS:
        return
    tensors: dict[ir.Value, Tensor] = {}
    for weights, made_of_them in step.tiled_filters:
        tensors.update(zip(made_of_them, tiled_weights(_meta_tensor(weights, sizes, True)), strict=True))
    for value in (*step.inputs, *step.outputs):
        if value not in tensors:
            tensors[value] = _meta_tensor(value, sizes, step.channels_last)
    for value, output in graph.ends_of_outputs.items():
        if value in tensors and output in tensors:
            tensors[value] = tensors[output][-len(tensors[value]) :]
    inputs = [tensors[value] for value in step.inputs]
    fused_function(step.call, tuning)(inputs, [tensors[value] for value in step.outputs], sizes)


def _meta_tensor(value: ir.Value, sizes: Sizes, channels_last: bool) -> Tensor:
    spec = spec_of(value)
    return empty(spec.resolve(sizes), getattr(torch, spec.dtype), torch.device("meta"), channels_last)
