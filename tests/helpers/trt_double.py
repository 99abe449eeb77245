"""TensorRT's runtime without a GPU: it keeps the real one's rules, and computes through the addresses it is given.

Only `Runtime` and what it creates are replaced. Enums and the logger's base class are the real ones.
"""

import ctypes
import functools
import json
import math
import weakref
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

import numpy as np
import onnxruntime
import tensorrt_rtx as trt

from halovae.engines.build import _Builder
from halovae.runtime.backends.tensorrt.backend import TensorRT, ports, tensor_format

ALIGNMENT = 256
STREAM = 0x5EED
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread
_DATA_TYPES = {"float32": trt.DataType.FLOAT, "float16": trt.DataType.HALF}
_REAL = {"Runtime": trt.Runtime, "ICudaEngine": trt.ICudaEngine, "IExecutionContext": trt.IExecutionContext}
_SESSIONS = {}


@dataclass
class Gpu:
    """What a test can set and see."""

    name: str = "Double (sm89)"
    failing: str | None = None  # the name of a method
    built: list = field(default_factory=list)  # (stage, profile)
    errors: list = field(default_factory=list)
    scratches: set = field(default_factory=set)  # (address, size), of every run that needed one
    runtimes: weakref.WeakSet = field(default_factory=weakref.WeakSet)


def install(monkeypatch):
    gpu = Gpu()

    def build(builder, stage, shapes):
        gpu.built.append((stage, shapes))
        return serialize(builder, stage, shapes)

    monkeypatch.setattr(_Builder, "_build", build)
    monkeypatch.setattr(trt, "Runtime", functools.partial(Runtime, gpu))
    monkeypatch.setattr(TensorRT, "_identify", lambda *_: gpu.name)
    monkeypatch.setattr(TensorRT, "stream_handle", lambda _: STREAM)
    return gpu


def serialize(builder, stage, shapes):
    """Stands in for `_Builder._build`. As with real engines, scratch follows the profile, and some need none."""
    plan = {
        "graph": str(builder.bundle.graph(stage)),
        "profile": shapes,
        "ports": {name: (spec.dtype, tensor_format(trt, spec).name) for name, spec in ports(stage).items()},
        "scratch": sum(math.prod(most) for _, most in shapes.values()) if stage.weights else 0,
    }
    return json.dumps(plan).encode()


def _compute(graph, inputs):
    key = Path(graph).name  # a hash of its content, so copies of a bundle share sessions
    if key not in _SESSIONS:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
        _SESSIONS[key] = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return {f"out{index}": output for index, output in enumerate(_SESSIONS[key].run(None, inputs))}


class _Refused(Exception):
    pass


def _require(condition, message):
    if not condition:
        raise _Refused(message)


def _fails_with(result):
    """A refusal is logged, and the method returns `result`."""

    def decorate(method):
        @functools.wraps(method)
        def guarded(self, *args, **kwargs):
            try:
                _require(self._gpu.failing != method.__name__, "injected failure")
                _require(self._owners_alive(), "its owner was destroyed first")
                return method(self, *args, **kwargs)
            except _Refused as refusal:
                self._gpu.errors.append(f"{method.__name__}: {refusal}")
                self._logger.log(trt.ILogger.Severity.ERROR, self._gpu.errors[-1])
                return result

        return guarded

    return decorate


class Specced:
    """A subclass has no public name that the real class of its name lacks. It does not keep its owner alive."""

    _owner = None

    def __init_subclass__(cls):
        for name in vars(cls):
            if not name.startswith("_"):
                getattr(_REAL[cls.__name__], name)

    def __init__(self, owner):
        self._owner, self._gpu, self._logger = weakref.ref(owner), owner._gpu, owner._logger

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            raise AttributeError(f"the double cannot set {name}")
        super().__setattr__(name, value)

    def _owners_alive(self):
        return self._owner is None or (self._owner() is not None and self._owner()._owners_alive())

    def __del__(self):
        if not self._owners_alive():
            self._gpu.errors.append(f"an {type(self).__name__} outlived its owner")


class Runtime(Specced):
    def __init__(self, gpu, logger):
        if not isinstance(logger, trt.ILogger):
            raise TypeError("a runtime takes an ILogger")
        # While one runtime lives, TensorRT ignores the loggers of the others.
        self._gpu, self._logger = gpu, next((other._logger for other in gpu.runtimes), logger)
        gpu.runtimes.add(self)

    @_fails_with(None)
    def deserialize_cuda_engine(self, serialized_engine):
        try:
            plan = json.loads(bytes(memoryview(serialized_engine)))
        except ValueError:
            raise _Refused("not an engine") from None
        return ICudaEngine(self, plan)


class ICudaEngine(Specced):
    def __init__(self, runtime, plan):
        super().__init__(runtime)
        self._plan = plan

    @property
    def device_memory_size_v2(self):
        return self._plan["scratch"]

    def get_tensor_dtype(self, name):
        return _DATA_TYPES[self._plan["ports"][name][0]]

    def get_tensor_format(self, name):
        return getattr(trt.TensorFormat, self._plan["ports"][name][1])

    @_fails_with(None)
    def create_execution_context(self, strategy=trt.ExecutionContextAllocationStrategy.STATIC):
        _require(strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED, "it would own its scratch")
        return IExecutionContext(self)


class IExecutionContext(Specced):
    def __init__(self, engine):
        super().__init__(engine)
        self._plan, self._scratch = engine._plan, None
        self._inputs, self._outputs, self._addresses = {}, {}, {}

    @_fails_with(False)
    def set_input_shape(self, name, shape):
        _require(name in self._plan["profile"], f"{name} is not an input")
        least, most = self._plan["profile"][name]
        inside = len(shape) == len(most) and all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))
        _require(inside, f"{shape} is outside the profile")
        self._inputs[name], self._outputs = tuple(shape), {}
        return True

    @_fails_with(trt.Dims())
    def get_tensor_shape(self, name):
        return trt.Dims(self._shapes()[name])

    @_fails_with(None)
    def set_device_memory(self, memory, size):
        _require(memory or not size, "the scratch is null")
        _require(memory % ALIGNMENT == 0, "the scratch is misaligned")
        _require(size >= self._plan["scratch"], "the scratch is too small")
        self._scratch = memory, size

    @_fails_with(False)
    def set_tensor_address(self, name, memory):
        _require(name in self._plan["ports"], f"{name} is not a tensor")
        _require(memory, f"{name} is null")
        _require(memory % ALIGNMENT == 0, f"{name} is misaligned")
        self._addresses[name] = memory
        return True

    @_fails_with(False)
    def execute_async_v3(self, stream_handle):
        _require(stream_handle not in _DEFAULT_STREAMS, "this is a default stream")
        _require(self._addresses.keys() == self._plan["ports"].keys(), "an address is not set")
        _require(self._scratch or not self._plan["scratch"], "the scratch is not set")
        views, spans = {}, {"the scratch": self._scratch} if self._plan["scratch"] else {}
        for name, shape in self._shapes().items():
            views[name], size = self._view(name, shape)
            spans[name] = self._addresses[name], size
        for (a, (a_start, a_size)), (b, (b_start, b_size)) in combinations(spans.items(), 2):
            apart = a_start + a_size <= b_start or b_start + b_size <= a_start
            _require(apart or {a, b} <= self._inputs.keys(), f"{a} overlaps {b}")
        if self._plan["scratch"]:
            self._gpu.scratches.add(self._scratch)
            ctypes.memset(self._scratch[0], 0xFF, self._scratch[1])  # NaN in every float type
        for name, output in _compute(self._plan["graph"], {name: views[name].copy() for name in self._inputs}).items():
            views[name][...] = output
        return True

    def _shapes(self):
        """The outputs' shapes come from the graph itself, not from the manifest that the driver reads."""
        _require(self._inputs.keys() == self._plan["profile"].keys(), "an input's shape is not set")
        if not self._outputs:
            zeros = {name: np.zeros(shape, self._plan["ports"][name][0]) for name, shape in self._inputs.items()}
            self._outputs = {name: output.shape for name, output in _compute(self._plan["graph"], zeros).items()}
        return self._inputs | self._outputs

    def _view(self, name, shape):
        """The memory at a tensor's address, in its logical order, and the bytes that it spans."""
        dtype, layout = self._plan["ports"][name]
        stored = shape if layout == "LINEAR" else (shape[0], *shape[2:], -(-shape[1] // 8) * 8)
        size = math.prod(stored) * np.dtype(dtype).itemsize
        array = np.frombuffer((ctypes.c_char * size).from_address(self._addresses[name]), dtype).reshape(stored)
        return array if layout == "LINEAR" else np.moveaxis(array[..., : shape[1]], -1, 1), size
