"""TensorRT's runtime without a GPU. It keeps the real one's rules, and computes through the addresses that it is given.

`Runtime` and what it creates are replaced, and an engine is a JSON description of its graph. Enums and the logger's
base class are the real ones.

It takes no layout from the code under test. A port's type comes from the ONNX file, its format from what the real
builder is told, and its strides from NVIDIA's definition of that format.
"""

import ctypes
import functools
import json
import math
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import tensorrt_rtx as trt

from halovae.engines.build import _Builder
from halovae.runtime.backends.tensorrt import backend

ALIGNMENT = 256
STREAM = 0x5EED
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread
_DATA_TYPES = {"float32": trt.DataType.FLOAT, "float16": trt.DataType.HALF}
_REAL_CLASSES = {"Runtime": trt.Runtime, "ICudaEngine": trt.ICudaEngine, "IExecutionContext": trt.IExecutionContext}
_REAL_BUILD = _Builder._build

# Both go by the name of a graph's file. That is a hash of its content, so copies of a bundle share the entries.
_PORTS = {}
_SESSIONS = {}


class Port(NamedTuple):
    dtype: str
    format: str  # its name in trt.TensorFormat


class Span(NamedTuple):
    address: int
    nbytes: int

    def overlaps(self, other):
        return self.address < other.address + other.nbytes and other.address < self.address + self.nbytes


@dataclass
class FakeTensorRT:
    """What a test can set and see."""

    gpu_name: str = "Double (sm89)"
    failing: str | None = None  # the name of a method that is to fail
    built: list = field(default_factory=list)  # (stage, profile) of each engine
    errors: list = field(default_factory=list)
    scratches: set = field(default_factory=set)  # the Span of every run that needed one
    layouts: set = field(default_factory=set)  # (dtype, channels, format) of every tensor of four axes that was bound
    runtimes: weakref.WeakSet = field(default_factory=weakref.WeakSet)


def install(monkeypatch):
    fake = FakeTensorRT()

    def build(builder, stage, shapes):
        fake.built.append((stage, shapes))
        return serialize(builder, stage, shapes)

    monkeypatch.setattr(_Builder, "_build", build)
    monkeypatch.setattr(trt, "Runtime", functools.partial(Runtime, fake))
    monkeypatch.setattr(backend, "gpu_name", lambda device: fake.gpu_name)
    monkeypatch.setattr(backend.TensorRT, "require_ready", lambda *_: None)
    monkeypatch.setattr(backend.TensorRT, "stream_handle", lambda _: STREAM)
    return fake


def serialize(builder, stage, shapes):
    """Stands in for `_Builder._build`. As with real engines, scratch follows the profile, and some need none."""
    graph = builder.bundle.graph(stage)
    if graph.name not in _PORTS:
        dtypes = _dtypes_in_file(graph)
        if "float16" in dtypes.values():
            masks = _masks_given_to_the_builder(builder, stage, shapes)
            ports = {name: Port(dtype, _format_of(name, dtype, masks[name])) for name, dtype in dtypes.items()}
        else:  # HWC8 exists only for 16-bit types, so there is no need to ask the builder, which is slow
            ports = {name: Port(dtype, "LINEAR") for name, dtype in dtypes.items()}
        _PORTS[graph.name] = ports
    plan = {
        "graph": str(graph),
        "profile": shapes,
        "ports": _PORTS[graph.name],
        "scratch": sum(math.prod(most) for _, most in shapes.values()) if stage.weights else 0,
    }
    return json.dumps(plan).encode()


def _dtypes_in_file(path):
    graph = onnx.load(path, load_external_data=False).graph
    return {
        port.name: onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type).name
        for port in (*graph.input, *graph.output)
    }


class _Stopped(Exception):
    pass


def _masks_given_to_the_builder(builder, stage, shapes):
    """Runs the real build up to where TensorRT would compile, and returns each port's `allowed_formats`."""
    masks = {}

    def note_and_stop(trt_builder, network, config):
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        for tensor in inputs + outputs:
            masks[tensor.name] = tensor.allowed_formats
        raise _Stopped

    with mock.patch.object(trt.Builder, "build_serialized_network", note_and_stop), suppress(_Stopped):
        _REAL_BUILD(builder, stage, shapes)
    return masks


def _format_of(name, dtype, mask):
    """Given several formats, TensorRT would choose for itself. So a mask must allow exactly one."""
    if mask == 1 << int(trt.TensorFormat.LINEAR):
        return "LINEAR"
    assert mask == 1 << int(trt.TensorFormat.HWC8), f"{name} must be LINEAR or HWC8, and its mask is {mask:#b}"
    assert dtype == "float16", f"{name} is {dtype}, and HWC8 exists only for 16-bit types"
    return "HWC8"


def memory_layout(tensor_format, shape):
    """Returns a tensor's strides and the memory that it takes, both in elements. A shape is NCHW in any format."""
    if tensor_format == "LINEAR":  # row-major
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], math.prod(shape)
    # HWC8 has the channels last, padded to a multiple of 8.
    count, channels, rows, columns = shape
    pixel = 8 * math.ceil(channels / 8)
    row = columns * pixel
    frame = rows * row
    return [frame, 1, row, pixel], count * frame


def _compute(graph, inputs):
    key = Path(graph).name
    if key not in _SESSIONS:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4  # fatal
        options.enable_cpu_mem_arena = False
        _SESSIONS[key] = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    names = [output.name for output in _SESSIONS[key].get_outputs()]
    return dict(zip(names, _SESSIONS[key].run(names, inputs), strict=True))


class _Refused(Exception):
    pass


def _require(condition, message):
    if not condition:
        raise _Refused(message)


def _fails_with(result):
    """Makes a method fail as TensorRT's do: it logs the reason, and returns `result`."""

    def decorate(method):
        @functools.wraps(method)
        def guarded(self, *args, **kwargs):
            try:
                _require(self._fake.failing != method.__name__, "injected failure")
                _require(self._owners_alive(), "its owner was destroyed first")
                return method(self, *args, **kwargs)
            except _Refused as refusal:
                self._fake.errors.append(f"{method.__name__}: {refusal}")
                self._logger.log(trt.ILogger.Severity.ERROR, self._fake.errors[-1])
                return result

        return guarded

    return decorate


class StandIn:
    """Stands in for the real class of the same name, and may have no public name that the real one lacks.

    Like the real objects, it does not keep alive the owner that made it.
    """

    _owner = None

    def __init_subclass__(cls):
        for name in vars(cls):
            if not name.startswith("_"):
                getattr(_REAL_CLASSES[cls.__name__], name)

    def __init__(self, owner):
        self._owner = weakref.ref(owner)
        self._fake = owner._fake
        self._logger = owner._logger

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            raise AttributeError(f"the double cannot set {name}")
        super().__setattr__(name, value)

    def _owners_alive(self):
        if self._owner is None:  # a runtime has none
            return True
        owner = self._owner()
        return owner is not None and owner._owners_alive()

    def __del__(self):
        if not self._owners_alive():
            self._fake.errors.append(f"an {type(self).__name__} outlived its owner")


class Runtime(StandIn):
    def __init__(self, fake, logger):
        if not isinstance(logger, trt.ILogger):
            raise TypeError("a runtime takes an ILogger")
        self._fake = fake
        # While one runtime lives, TensorRT ignores the loggers of the others.
        living = list(fake.runtimes)
        self._logger = living[0]._logger if living else logger
        fake.runtimes.add(self)

    @_fails_with(None)
    def deserialize_cuda_engine(self, serialized_engine):
        try:
            plan = json.loads(bytes(memoryview(serialized_engine)))
        except ValueError:
            raise _Refused("not an engine") from None
        return ICudaEngine(self, plan)


class ICudaEngine(StandIn):
    def __init__(self, runtime, plan):
        super().__init__(runtime)
        self._plan = plan
        self._ports = {name: Port(*fields) for name, fields in plan["ports"].items()}

    @property
    def device_memory_size_v2(self):
        return self._plan["scratch"]

    def get_tensor_dtype(self, name):
        return _DATA_TYPES[self._ports[name].dtype]

    def get_tensor_format(self, name):
        return getattr(trt.TensorFormat, self._ports[name].format)

    @_fails_with(None)
    def create_execution_context(self, strategy=trt.ExecutionContextAllocationStrategy.STATIC):
        _require(strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED, "it would own its scratch")
        return IExecutionContext(self)


class IExecutionContext(StandIn):
    def __init__(self, engine):
        super().__init__(engine)
        self._plan = engine._plan
        self._ports = engine._ports
        self._scratch = None
        self._input_shapes = {}
        self._output_shapes = {}
        self._addresses = {}

    @_fails_with(False)
    def set_input_shape(self, name, shape):
        _require(name in self._plan["profile"], f"{name} is not an input")
        least, most = self._plan["profile"][name]
        inside = len(shape) == len(most) and all(least[axis] <= size <= most[axis] for axis, size in enumerate(shape))
        _require(inside, f"{shape} is outside the profile")
        self._input_shapes[name] = tuple(shape)
        self._output_shapes = {}
        return True

    @_fails_with(trt.Dims())
    def get_tensor_shape(self, name):
        return trt.Dims(self._shapes()[name])

    @_fails_with(None)
    def set_device_memory(self, memory, size):
        _require(memory or not size, "the scratch is null")
        _require(memory % ALIGNMENT == 0, "the scratch is misaligned")
        _require(size >= self._plan["scratch"], "the scratch is too small")
        self._scratch = Span(memory, size)

    @_fails_with(False)
    def set_tensor_address(self, name, memory):
        _require(name in self._ports, f"{name} is not a tensor")
        _require(memory, f"{name} is null")
        _require(memory % ALIGNMENT == 0, f"{name} is misaligned")
        self._addresses[name] = memory
        return True

    @_fails_with(False)
    def execute_async_v3(self, stream_handle):
        _require(stream_handle not in _DEFAULT_STREAMS, "this is a default stream")
        _require(self._addresses.keys() == self._ports.keys(), "an address is not set")
        _require(self._scratch or not self._plan["scratch"], "the scratch is not set")
        views, spans = {}, {}
        if self._plan["scratch"]:
            spans["the scratch"] = self._scratch
        for name, shape in self._shapes().items():
            views[name], spans[name] = self._view(name, shape)
        for a, b in combinations(spans, 2):
            both_inputs = a in self._input_shapes and b in self._input_shapes
            _require(both_inputs or not spans[a].overlaps(spans[b]), f"{a} overlaps {b}")
        if self._plan["scratch"]:
            self._fake.scratches.add(self._scratch)
            ctypes.memset(self._scratch.address, 0xFF, self._scratch.nbytes)  # NaN in every float type
        inputs = {name: views[name].copy() for name in self._input_shapes}
        for name, output in _compute(self._plan["graph"], inputs).items():
            views[name][...] = output
        return True

    def _shapes(self):
        """The outputs' shapes come from the graph itself, not from the manifest that the backend reads."""
        _require(self._input_shapes.keys() == self._plan["profile"].keys(), "an input's shape is not set")
        if not self._output_shapes:
            zeros = {name: np.zeros(shape, self._ports[name].dtype) for name, shape in self._input_shapes.items()}
            self._output_shapes = {name: output.shape for name, output in _compute(self._plan["graph"], zeros).items()}
        return self._input_shapes | self._output_shapes

    def _view(self, name, shape):
        """Returns the memory at a tensor's address as an array of its shape, and the span of that memory."""
        port = self._ports[name]
        if len(shape) == 4:
            self._fake.layouts.add((port.dtype, shape[1], port.format))
        strides, elements = memory_layout(port.format, shape)
        item_bytes = np.dtype(port.dtype).itemsize
        span = Span(self._addresses[name], elements * item_bytes)
        memory = (ctypes.c_char * span.nbytes).from_address(span.address)
        return np.ndarray(shape, port.dtype, memory, strides=[stride * item_bytes for stride in strides]), span
