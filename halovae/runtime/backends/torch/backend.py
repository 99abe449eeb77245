"""Runs a bundle's stage graphs with PyTorch's operators: on any device, optionally compiled and as CUDA graphs."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import dlpack

from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.sizes import Sizes
from halovae.errors import BackendError
from halovae.runtime.backends.base import Backend, StageFunction, require
from halovae.runtime.planning.footprint import SharedWeights

log = logging.getLogger("halovae")

_SHAPES_PER_STAGE = 256  # whose CUDA graphs are kept
_COMPILED_FUNCTIONS = 8192  # that are kept; a size takes one for each distinct stage
_FORWARDS: dict[str, Any] = {}  # by source code; they hold no weights


@contextmanager
def full_precision() -> Iterator[None]:
    """float32 means float32: by default, cuDNN rounds its operands to ten bits."""
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]
    before = [setting.fp32_precision for setting in settings]
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


class Torch(Backend):
    def __init__(
        self, name: str, bundle: Bundle, device: torch.device, compile: bool = False, cuda_graphs: bool = False
    ) -> None:
        require("onnx_ir", "torch")
        from halovae.runtime.backends.torch.weights import DeviceWeights

        if cuda_graphs and device.type != "cuda":
            raise BackendError(f"CUDA graphs need a CUDA device, and this is {device}")
        super().__init__(name, bundle, device)
        if device.type == "cuda" and not compile:
            log.info("the torch backend is about three times as fast on a GPU with --compile (compile=True)")
        self._compile, self.fixed_addresses = compile, cuda_graphs
        self._graph_pool: Any = None
        self._weights = DeviceWeights(device, channels_last=bundle.manifest.dtype in ("float16", "bfloat16"))
        self.footprint = SharedWeights(bundle)

    def channels_last(self, spec: TensorSpec) -> bool:
        return spec.channels_last

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        from halovae.bundle.graphs import read_inlined
        from halovae.runtime.backends.torch.fusion import fuse
        from halovae.runtime.backends.torch.operators import translate

        module, constants = translate(read_inlined(self.bundle.graph(stage)).graph)
        weights = [self._weights.get(constant) for constant in constants]
        if not self._compile:
            fuse(module.graph)
        _write_to_arguments(module, len(stage.outputs))
        function = _FORWARDS.setdefault(module.code, module.forward) if self._compile else module.forward

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            if self._compile:
                # As views of one arena they would count as aliases of each other, which defeats the compiler.
                tensors = [*weights, *(dlpack.from_dlpack(dlpack.to_dlpack(tensor)) for tensor in (*inputs, *outputs))]
                _compiled(function, tuple((t.shape, t.stride(), t.dtype, t.device) for t in tensors))(*tensors)
            else:
                function(*weights, *inputs, *outputs)

        kernel = full_precision()(run) if self.bundle.manifest.dtype == "float32" and self.stream else run
        return self._captured(kernel) if self.fixed_addresses else kernel

    def _captured(self, kernel: StageFunction) -> StageFunction:
        """A graph per set of addresses and shapes. The first call runs plainly, which also warms the kernels up."""
        graphs: dict[tuple[Any, ...], torch.cuda.CUDAGraph] = {}

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor, sizes: Sizes) -> None:
            key = tuple((tensor.data_ptr(), tensor.shape) for tensor in (*inputs, *outputs))
            if key in graphs:
                graphs[key].replay()
                return
            kernel(inputs, outputs, scratch, sizes)
            self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()  # stages run in turn, so share one
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                kernel(inputs, outputs, scratch, sizes)
            finally:
                graph.capture_end()
            graphs[key] = graph
            if len(graphs) > _SHAPES_PER_STAGE:
                del graphs[next(iter(graphs))]

        return run

    def release(self) -> None:
        super().release()
        self._graph_pool = None
        self._weights.clear()


def _write_to_arguments(module: fx.GraphModule, count: int) -> None:
    """Make `module` write its results into `count` more arguments; a compiler then needs no copy."""
    graph = module.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        targets = [graph.placeholder(f"out{index}") for index in range(count)]
    end = graph.output_node()
    results: Any = end.args[0]
    with graph.inserting_before(end):
        for target, result in zip(targets, results, strict=True):
            graph.call_method("copy_", (target, result))
    end.args = (None,)
    module.recompile()


@lru_cache(maxsize=_COMPILED_FUNCTIONS)
def _compiled(forward: MethodType, tensor_types: Hashable) -> Callable[..., Any]:
    """`forward`, compiled for one set of shapes. torch limits the compilations of a code object, hence the copy."""
    function = FunctionType(forward.__code__.replace(), forward.__func__.__globals__)
    return torch.compile(MethodType(function, forward.__self__), dynamic=False, fullgraph=True)
