"""Compiles a part's kernels on several cores before its first chunk, which would compile them one after another."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import onnx_ir as ir
import torch
import triton
from torch import Tensor

from halovae.bundle.graphs import spec_of
from halovae.runtime.backends.triton.common import empty
from halovae.runtime.backends.triton.graph import StageGraph
from halovae.runtime.backends.triton.stage import KERNELS, launch_fused

_ANY_SIZES = {"h": 2, "w": 2, "full": 2, "n": 2}  # no kernel depends on them


def compile_side_by_side(graphs: Iterable[StageGraph]) -> None:
    """Kernels that Triton already has, in memory or on disk, cost next to nothing."""
    copy_context().run(_compile, graphs)  # after an error or an interrupt, Triton's mode would stay on in this context


def _compile(graphs: Iterable[StageGraph]) -> None:
    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        for step in (step for graph in graphs for step in graph.steps):
            if step.call is not None and type(step.call.operator) in KERNELS:
                inputs = [_stand_in(value, step.channels_last) for value in step.call.inputs.values()]
                outputs = [_stand_in(value, step.channels_last) for value in step.call.outputs.values()]
                launch_fused(step.call, inputs, outputs, _ANY_SIZES)


def _stand_in(value: ir.Value, channels_last: bool) -> Tensor:
    spec = spec_of(value)
    return empty(spec.resolve(_ANY_SIZES), getattr(torch, spec.dtype), torch.device("meta"), channels_last)
