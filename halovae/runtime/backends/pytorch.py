"""Runs a bundle's stage graphs with PyTorch's operators: on any device, optionally compiled and as CUDA graphs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import dlpack

from halovae.bundle import Bundle
from halovae.engines import Limits
from halovae.errors import BackendError
from halovae.manifest import Stage
from halovae.runtime.backends.base import Backend, Kernel, require

log = logging.getLogger("halovae")

_SHAPES_PER_STAGE = 256  # that torch.compile or CUDA graphs may specialise for
_COMPILED: dict[str, Callable[..., Any]] = {}  # by source code; they hold no weights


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
    channels_last = True

    def __init__(
        self, name: str, bundle: Bundle, device: torch.device, compile: bool = False, cuda_graphs: bool = False
    ) -> None:
        require("onnx", "torch")
        if cuda_graphs and device.type != "cuda":
            raise BackendError(f"CUDA graphs need a CUDA device, and this is {device}")
        super().__init__(name, bundle, device)
        if device.type == "cuda" and not compile:
            log.info("the torch backend is about three times as fast on a GPU with --compile (compile=True)")
        self._compile, self.fixed_addresses = compile, cuda_graphs
        self._graph_pool: Any = None

    def load(self, key: str, stage: Stage, limits: Limits | None) -> Kernel:
        from halovae.runtime.backends.torch_fusion import fuse
        from halovae.runtime.backends.torch_ops import translate

        module, weights = translate(self.bundle.graph(stage))
        weights = [self._place(weight) for weight in weights]
        if not self._compile:
            fuse(module.graph)
        function = self._function(module, len(stage.outputs))

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor) -> None:
            if self._compile:
                # As views of one arena they would count as aliases of each other, which defeats the compiler.
                tensors = [dlpack.from_dlpack(dlpack.to_dlpack(tensor)) for tensor in (*inputs, *outputs)]
                with torch._dynamo.config.patch(recompile_limit=_SHAPES_PER_STAGE, fail_on_recompile_limit_hit=True):
                    function(*weights, *tensors)
            else:
                function(*weights, *inputs, *outputs)

        kernel = full_precision()(run) if self.bundle.manifest.dtype == "float32" and self.stream else run
        return self._captured(kernel) if self.fixed_addresses else kernel

    def _place(self, weight: Tensor) -> Tensor:
        filters = weight.ndim == 4 and weight.dtype.itemsize == 2
        return weight.to(self.device, memory_format=torch.channels_last if filters else torch.contiguous_format)

    def _function(self, module: fx.GraphModule, count: int) -> Callable[..., Any]:
        """`module`, made to write its results into `count` more arguments; a compiler then needs no copy."""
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
        if self._compile and module.code not in _COMPILED:
            _COMPILED[module.code] = torch.compile(module.forward, dynamic=False, fullgraph=True)
        return _COMPILED[module.code] if self._compile else module.forward

    def _captured(self, kernel: Kernel) -> Kernel:
        """A graph per set of addresses and shapes. The first call runs plainly, which also warms the kernels up."""
        graphs: dict[tuple[Any, ...], torch.cuda.CUDAGraph] = {}

        def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], scratch: Tensor) -> None:
            key = tuple((tensor.data_ptr(), tensor.shape) for tensor in (*inputs, *outputs))
            if key in graphs:
                graphs[key].replay()
                return
            kernel(inputs, outputs, scratch)
            self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()  # stages run in turn, so share one
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                kernel(inputs, outputs, scratch)
            finally:
                graph.capture_end()
            graphs[key] = graph
            if len(graphs) > _SHAPES_PER_STAGE:
                del graphs[next(iter(graphs))]

        return run

    def release(self) -> None:
        super().release()
        self._graph_pool = None
