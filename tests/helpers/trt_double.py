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
from trt_support import trt

from halovae.engines.compiler import Compiled, Compiler
from halovae.runtime.backends.tensorrt import backend
from halovae.runtime.backends.tensorrt.library import Gpu

ALIGNMENT = 256
STREAM = 0x5EED
_DEFAULT_STREAMS = (0, 1, 2)  # null, legacy and per-thread
_DATA_TYPES = {"float32": trt.DataType.FLOAT, "float16": trt.DataType.HALF}
_REAL_CLASSES = {
    name: getattr(trt, name)
    for name in ("Runtime", "ICudaEngine", "IExecutionContext", "IRuntimeConfig", "IRuntimeCache")
}
_REAL_COMPILE = Compiler.compile
_HEADER_BYTES = 64

ADA = Gpu("Double", (8, 9), 24 * 2**30)
TURING = Gpu("Old double", (7, 5), 8 * 2**30)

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

    gpu: Gpu = ADA
    builder_sees_gpu: bool = False
    scratch_factor: int = 1  # bytes of scratch for each element of the inputs
    scratch_shrinks: bool = True  # whether an engine asks for less on shapes below its largest
    validity: tuple | None = None  # in place of what `get_engine_validity` would say
    failing: str | None = None  # the name of a method that is to fail
    built: list = field(default_factory=list)  # (stage, profile) of each engine
    loaded: int = 0  # engines that have been deserialized
    calls: list = field(default_factory=list)  # the inputs' shapes of every run of an engine
    compiled: list = field(default_factory=list)  # as TensorRT-RTX would: each graph and shapes that no cache had
    specialization: set = field(default_factory=set)  # the strategies that contexts were made with
    errors: list = field(default_factory=list)
    scratches: set = field(default_factory=set)  # the Span of every run that needed one
    layouts: set = field(default_factory=set)  # (dtype, channels, format) of every tensor of four axes that was bound
    runtimes: weakref.WeakSet = field(default_factory=weakref.WeakSet)


def install(monkeypatch, cache_home):
    fake = FakeTensorRT()

    def compile(compiler, stage, shapes):
        fake.built.append((stage, shapes))
        return serialize(compiler, stage, shapes, fake.scratch_factor)

    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    monkeypatch.setattr(Compiler, "compile", compile)
    monkeypatch.setattr(trt, "Runtime", functools.partial(Runtime, fake))
    monkeypatch.setattr("halovae.engines.compiler.visible_gpu", lambda: fake.gpu if fake.builder_sees_gpu else None)
    monkeypatch.setattr(backend, "gpu_of", lambda device: fake.gpu)
    monkeypatch.setattr(backend.TensorRT, "require_ready", lambda *_: None)
    monkeypatch.setattr(backend.TensorRT, "stream_handle", lambda _: STREAM)
    return fake


def serialize(builder, stage, shapes, scratch_factor=1):
    """Stands in for `Compiler.compile`. As with real engines, scratch follows the shapes, and some need none."""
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
        "scratch_factor": scratch_factor if stage.weights else 0,
    }
    plan["scratch"] = _scratch_for(plan, [most for _, _, most in shapes.values()])
    return Compiled(json.dumps(plan).encode(), [f"Total Activation Memory: {plan['scratch']} bytes"])


def _scratch_for(plan, input_shapes):
    return plan["scratch_factor"] * sum(math.prod(shape) for shape in input_shapes)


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
        _REAL_COMPILE(builder, stage, shapes)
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
        is_property = isinstance(getattr(type(self), name, None), property)
        if not name.startswith("_") and not is_property:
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
        self._fake.loaded += 1
        return ICudaEngine(self, plan)

    @property
    def engine_header_size(self):
        return _HEADER_BYTES

    def get_engine_validity(self, buffer):
        if len(buffer) < _HEADER_BYTES or not buffer.startswith(b'{"graph"'):
            return trt.EngineValidity.INVALID, int(trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE)
        return self._fake.validity or (trt.EngineValidity.VALID, 0)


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
    def create_runtime_config(self):
        return IRuntimeConfig(self)

    @_fails_with(None)
    def create_execution_context(self, strategy=trt.ExecutionContextAllocationStrategy.STATIC):
        config = strategy if isinstance(strategy, IRuntimeConfig) else None
        if config is not None:
            _require(config._owner() is self, "the config is another engine's")
            self._fake.specialization.add(config._specialization.name)
            strategy = config._allocation
        _require(strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED, "it would own its scratch")
        return IExecutionContext(self, config)


class IRuntimeConfig(StandIn):
    def __init__(self, engine):
        super().__init__(engine)
        self._allocation = trt.ExecutionContextAllocationStrategy.STATIC
        self._specialization = trt.DynamicShapesKernelSpecializationStrategy.LAZY
        self._cache = None

    @property
    def dynamic_shapes_kernel_specialization_strategy(self):
        return self._specialization

    @dynamic_shapes_kernel_specialization_strategy.setter
    def dynamic_shapes_kernel_specialization_strategy(self, strategy):
        self._specialization = strategy

    def set_execution_context_allocation_strategy(self, strategy):
        self._allocation = strategy

    @_fails_with(None)
    def create_runtime_cache(self):
        return IRuntimeCache(self)

    @_fails_with(False)
    def set_runtime_cache(self, cache):
        self._cache = weakref.ref(cache)  # the real one does not keep it alive either, and crashes without it
        return True


class IRuntimeCache(StandIn):
    def __init__(self, config):
        super().__init__(config)
        self._kernels = set()

    @_fails_with(None)
    def serialize(self):
        return memoryview(json.dumps(sorted(self._kernels)).encode())

    @_fails_with(False)
    def deserialize(self, blob):
        try:
            self._kernels.update(json.loads(blob))
        except ValueError:
            raise _Refused("not a cache") from None
        return True


class IExecutionContext(StandIn):
    def __init__(self, engine, config):
        super().__init__(engine if config is None else config)
        self._cache = None if config is None else config._cache
        self._own_kernels = set()
        self._needed_scratch = engine._plan["scratch"]  # until it is laid out for other shapes
        self._plan = engine._plan
        self._ports = engine._ports
        self._scratch = None
        self._input_shapes = {}
        self._output_shapes = {}
        self._addresses = {}

    @_fails_with(False)
    def set_input_shape(self, name, shape):
        _require(name in self._plan["profile"], f"{name} is not an input")
        least, _, most = self._plan["profile"][name]
        inside = len(shape) == len(most) and all(least[axis] <= size <= most[axis] for axis, size in enumerate(shape))
        _require(inside, f"{shape} is outside the profile")
        self._input_shapes[name] = tuple(shape)
        self._output_shapes = {}
        self._needed_scratch = self._plan["scratch"]
        return True

    @_fails_with(0)
    def update_device_memory_size_for_shapes(self):
        _require(self._input_shapes.keys() == self._plan["profile"].keys(), "an input's shape is not set")
        if self._fake.scratch_shrinks:
            self._needed_scratch = _scratch_for(self._plan, self._input_shapes.values())
        return self._needed_scratch

    def _owners_alive(self):
        cache_alive = self._cache is None or (self._cache() is not None and self._cache()._owners_alive())
        return cache_alive and super()._owners_alive()

    def _compile_kernels(self):
        kernels = self._own_kernels if self._cache is None else self._cache()._kernels
        key = f"{Path(self._plan['graph']).name} {self._input_shapes}"
        if key not in kernels:
            kernels.add(key)
            self._fake.compiled.append(key)

    @_fails_with(trt.Dims())
    def get_tensor_shape(self, name):
        return trt.Dims(self._shapes()[name])

    @_fails_with(None)
    def set_device_memory(self, memory, size):
        _require(memory or not size, "the scratch is null")
        _require(memory % ALIGNMENT == 0, "the scratch is misaligned")
        _require(size >= self._needed_scratch, "the scratch is too small")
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
            _require(self._scratch.nbytes >= self._needed_scratch, "the scratch is too small")
            self._fake.scratches.add(self._scratch)
            ctypes.memset(self._scratch.address, 0xFF, self._scratch.nbytes)  # NaN in every float type
        self._compile_kernels()
        self._fake.calls.append(dict(self._input_shapes))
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
