"""Runs a bundle's stage graphs with PyTorch's operators: on any device, optionally compiled.

The modules that need the optional package onnx_ir are imported only where they are used.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import dlpack

from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Sizes, Stage, TensorSpec
from halovae.runtime.backends.base import Backend, StageFunction, StageSettings, require
from halovae.runtime.backends.tuning import UNTUNED, Tuning
from halovae.runtime.planning.footprint import Footprint, SharedWeights

log = logging.getLogger("halovae")

_MAX_COMPILATIONS = 8192  # each frame size takes one for each distinct stage

# The first `forward` that had each source code. Weights are arguments, so this keeps none alive.
_FORWARDS: dict[str, Any] = {}


@dataclass(eq=False)
class Torch(Backend):
    compile: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        from halovae.runtime.backends.torch.weights import DeviceWeights

        if self.device.type == "cuda" and not self.compile:
            log.info("the torch backend is about three times as fast on a GPU with --compile (compile=True)")
        self._settings = StageSettings(self.bundle.manifest.dtypes.values(), self.device, self.memory)
        self._weights = DeviceWeights(self.device, planar_dtypes=(torch.float32, torch.float64))

    @classmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        require("onnx_ir", extra="torch")

    @classmethod
    def footprint_for(cls, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> Footprint:
        return SharedWeights(bundle)

    def channels_last(self, spec: TensorSpec) -> bool:
        return spec.channels_last

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        from halovae.bundle.graphs import read_inlined
        from halovae.runtime.backends.torch.operators import fuse, translate

        graph, constants = translate(read_inlined(self.bundle.graph(stage)).graph)
        weights = [self._weights.get(constant) for constant in constants]
        if not self.compile:
            fuse(graph)
        _write_to_arguments(graph, len(stage.outputs))
        module = fx.GraphModule(torch.nn.Module(), graph)
        # Stages that differ only in their weights share one compilation.
        compiled = _FORWARDS.setdefault(module.code, module.forward) if self.compile else None

        @self._settings.applied(stage)
        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            if compiled is None:
                module.forward(*weights, *inputs, *outputs)
            else:
                _run_compiled(compiled, weights, (*inputs, *outputs))

        return run

    def release(self) -> None:
        super().release()
        self._weights.clear()


def _write_to_arguments(graph: fx.Graph, count: int) -> None:
    """Makes `graph` write its results into `count` more arguments, so that a compiler can leave out the last copy."""
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_operation):
        targets = [graph.placeholder(f"out{index}") for index in range(count)]
    return_node = graph.output_node()
    results: Any = return_node.args[0]
    with graph.inserting_before(return_node):
        for target, result in zip(targets, results, strict=True):
            graph.call_method("copy_", (target, result))
    return_node.args = (None,)


def _run_compiled(forward: MethodType, weights: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    """Runs a stage's `forward`, which is compiled anew for each set of shapes."""
    arguments = [*weights, *map(_with_own_storage, buffers)]
    signature = tuple((tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in arguments)
    _compiled(forward, signature)(*arguments)


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Returns the same memory as a tensor that torch does not know to be a view.

    The executor's buffers are views of one arena. The compiler would take them for aliases, and optimise little.
    """
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor))


@lru_cache(maxsize=_MAX_COMPILATIONS)
def _compiled(forward: MethodType, signature: Hashable) -> Callable[..., Any]:
    """Returns `forward`, compiled for one set of shapes. `signature` serves only as the cache's key."""
    # torch limits how often it compiles one code object, so each compilation gets a copy of the code.
    own_copy = FunctionType(forward.__code__.replace(), forward.__func__.__globals__)
    return torch.compile(MethodType(own_copy, forward.__self__), dynamic=False, fullgraph=True)
