"""Decides which GPUs a build is for, and turns a stage into an engine with TensorRT's builder, through Polygraphy."""

import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import ENGINES, Bundle, digest
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Manifest, Part, Stage
from halovae.errors import BackendError, optional_dependencies
from halovae.runtime.backends.base import require
from halovae.runtime.backends.names import TENSORRT, TENSORRT_MODULES, TENSORRT_RTX
from halovae.runtime.backends.tensorrt.library import BuildLog, Gpu, build_log, gpu_of, logger_for, tensor_format

log = logging.getLogger("halovae")

# A run takes 95% of what is free, and the CUDA context and any display have had their share by then.
_USABLE_SHARE = 0.9

# One stream lets an engine reuse the most scratch. Without TF32, float32 is float32.
_OPTIONS = {"max_aux_streams": 0, "tf32": False}
# With this, an engine asks for less scratch on a band that is smaller than its largest. TensorRT 10.9 lacks it.
_SHRINKING_SCRATCH = "RUNTIME_ACTIVATION_RESIZE_10_10"
_SCRATCH_LINE = re.compile(r"Total Activation Memory: (\d+)")
_LACK_OF_MEMORY = re.compile(r"OutOfMemory|out of memory|not find any implementation", re.I)


class ShapeRange(NamedTuple):
    least: tuple[int, ...]
    tuned: tuple[int, ...]  # the one that the builder chooses kernels for
    most: tuple[int, ...]


Profile = dict[str, ShapeRange]  # by input


def visible_gpu() -> Gpu | None:
    return gpu_of(torch.device("cuda", torch.cuda.current_device())) if torch.cuda.is_available() else None


def _rtx_target(trt: Any, visible: Gpu | None, portable: bool) -> str | None:
    if portable or visible is None:
        return None
    if hasattr(trt.ComputeCapability, visible.architecture.upper()):
        return visible.architecture
    log.warning("%s has no target for %s, so it builds portable engines; try %s", TENSORRT_RTX, visible, TENSORRT)
    return None


def _regular_target(trt: Any, visible: Gpu | None, portable: bool) -> str | None:
    major, minor = (int(number) for number in trt.__version__.split(".")[:2])
    if (major, minor) < (10, 9):
        raise BackendError(f"TensorRT 10.9 or later is needed, found {trt.__version__}")
    if visible is None:
        raise BackendError("tensorrt builds on the GPU that it is for, and there is none; tensorrt-rtx needs none")
    if not portable:
        return str(visible)
    if not visible.is_ampere_or_later:
        raise BackendError(f"tensorrt builds portable engines only on Ampere or later, and this is {visible}")
    return None


def profile(manifest: Manifest, part: Part, stage: Stage, limits: Limits) -> Profile:
    """An engine that takes several stills is tuned for one, so that a lone picture pays nothing for the batch."""
    fewest_lines = 1 if part.banded else part.min_side
    least = manifest.sizes(fewest_lines, across=part.min_side, full=part.min_side)
    sizes = (least, limits.sizes(manifest, stage), limits.largest_sizes(manifest, part, stage))
    return {port: ShapeRange(*map(spec.resolve, sizes)) for port, spec in stage.input_ports.items()}


class Compiled(NamedTuple):
    engine: bytes
    log: list[str]  # all of the builder's messages

    @property
    def scratch_bytes(self) -> int | None:
        """What the builder says that the largest call needs, or None if it does not say."""
        for message in self.log:
            if match := _SCRATCH_LINE.match(message):
                return int(match[1])
        return None


@dataclass
class Compiler:
    """Builds a bundle's engines with one set of options."""

    bundle: Bundle
    backend: str
    workspace: int | None = None
    optimization_level: int | None = None
    portable: bool = False

    def __post_init__(self) -> None:
        """Raises BackendError if the engines cannot be built here, or could not run where they are meant to."""
        self.folder = self.bundle.path / ENGINES / self.backend
        self._is_rtx = self.backend == TENSORRT_RTX
        self._trt = require(TENSORRT_MODULES[self.backend], self.backend)
        self.version: str = self._trt.__version__
        self.visible = visible_gpu()
        choose_target = _rtx_target if self._is_rtx else _regular_target
        self.target = choose_target(self._trt, self.visible, self.portable)  # as `Build.gpu` states it
        is_old_gpu = self.target is not None and self.visible is not None and not self.visible.is_ampere_or_later
        if is_old_gpu and "bfloat16" in self.bundle.manifest.dtypes.values():
            remedy = "export with --dtype float32, or float16 if the model allows"
            raise BackendError(f"{self.visible} has no bfloat16; {remedy}")

    @property
    def default_budget(self) -> int | None:
        """The bytes that a run can count on. They do not depend on what is free now, so that a build can resume."""
        if self.visible is None:
            return None
        mebibytes = int(_USABLE_SHARE * self.visible.memory) // 2**20
        return mebibytes * 2**20

    @property
    def scratch_shrinks(self) -> bool:
        """Whether its engines ask for less scratch in a call that is smaller than their largest."""
        return hasattr(self._trt.PreviewFeature, _SHRINKING_SCRATCH)

    def key(self, stage: Stage, shapes: Profile) -> str:
        """Returns a hash of all that goes into an engine."""
        formats = {name: tensor_format(self._trt, spec).name for name, spec in stage.ports.items()}
        settings = [_OPTIONS, _SHRINKING_SCRATCH, self.workspace, self.optimization_level]
        return digest([stage.graph, shapes, formats, settings, self.version, self.target])[:20]

    def compile(self, stage: Stage, shapes: Profile) -> Compiled:
        """Builds a stage's engine in a thread. On the main one, the builder's logger would swallow Ctrl-C."""
        _prepare_polygraphy(self._is_rtx, logger_for(self._trt))
        device = -1 if self._is_rtx else torch.cuda.current_device()  # -1 selects none
        with (
            build_log() as logged,
            ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread,
        ):
            engine = thread.submit(self._build, stage, shapes, logged).result()
        return Compiled(engine, logged.messages)

    def _build(self, stage: Stage, shapes: Profile, logged: BuildLog) -> bytes:
        from polygraphy.backend import trt as polygraphy
        from polygraphy.exception import PolygraphyException

        try:
            builder, network, parser = self._parse(stage)
            config = self._config(builder, network, shapes)
            parsed = (builder, network, parser)
            return bytes(polygraphy.engine_bytes_from_network(parsed, config, save_timing_cache=self._timing_cache))
        except PolygraphyException as error:
            reason = "; ".join(dict.fromkeys(logged.errors)) or " ".join(str(error).split())
            raise BackendError(f"{self.backend} could not build {stage.title}: {reason}{self._hint(reason)}") from error

    def _parse(self, stage: Stage) -> tuple[Any, Any, Any]:
        from polygraphy.backend import trt as polygraphy
        from polygraphy.exception import PolygraphyException

        builder, network = polygraphy.create_network(strongly_typed=True)
        parser = self._trt.OnnxParser(network, logger_for(self._trt))
        path, specs = self.bundle.graph(stage), stage.ports
        # TensorRT would inline the functions itself, but warn of the names that they repeat.
        if not parser.parse(ir.to_proto(read_inlined(path)).SerializeToString(), str(path)):
            raise PolygraphyException("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
        inputs = [network.get_input(index) for index in range(network.num_inputs)]
        outputs = [network.get_output(index) for index in range(network.num_outputs)]
        for tensor in inputs + outputs:
            tensor.allowed_formats = 1 << int(tensor_format(self._trt, specs[tensor.name]))  # a bit mask
        return builder, network, parser

    def _config(self, builder: Any, network: Any, shapes: Profile) -> Any:
        from polygraphy.backend import trt as polygraphy

        trt = self._trt
        ranges = polygraphy.Profile()
        for name, (least, tuned, most) in shapes.items():
            ranges.add(name, min=least, opt=tuned, max=most)
        # For both TensorRTs: Polygraphy's own function for TensorRT-RTX would leave TF32 on.
        config = polygraphy.create_config(
            builder, network, profiles=[ranges], load_timing_cache=self._timing_cache, **_OPTIONS
        )
        if self.scratch_shrinks:
            config.set_preview_feature(getattr(trt.PreviewFeature, _SHRINKING_SCRATCH), True)
        if self.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self.workspace)
        if self.optimization_level is not None:
            config.builder_optimization_level = self.optimization_level

        # By default, TensorRT builds for the visible GPU, and TensorRT-RTX for Ampere and later.
        gpu = self.target
        if not self._is_rtx and gpu is None:
            config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS
        if self._is_rtx and gpu is not None:
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(getattr(trt.ComputeCapability, gpu.upper()), 0):
                raise BackendError(f"{self.backend} refuses {gpu} as a target; build with --portable")
        return config

    @property
    def _timing_cache(self) -> str | None:
        """The timing cache's path. TensorRT-RTX has none, and one that is missing or damaged counts as empty."""
        if self._is_rtx:
            return None
        return str(self.folder / f"timing-{digest([self.version, str(self.visible)])[:8]}.cache")

    def _hint(self, reason: str) -> str:
        """Returns advice on a lack of memory, which TensorRT mostly reports as a layer that it has no kernel for."""
        smaller_bands = "build for smaller bands, with a lower --memory or more --tiles"
        if self.workspace is not None:
            return f"; if it lacks memory, raise --workspace, or {smaller_bands}"
        return f"; if it lacks memory, {smaller_bands}" if _LACK_OF_MEMORY.search(reason) else ""


def _prepare_polygraphy(rtx: bool, logger: Any) -> None:
    """Sets up Polygraphy's logs and its TensorRT. It chooses that once, when it is first imported."""
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(rtx))
    with optional_dependencies():
        from polygraphy import config
        from polygraphy.backend.trt import util
        from polygraphy.logger import G_LOGGER
    if bool(config.USE_TENSORRT_RTX) != rtx:
        raise BackendError("Polygraphy is already set up for the other TensorRT; build in a process of its own")
    util.TRT_LOGGER = logger  # its exceptions say that a build failed, and only the log says why
    G_LOGGER.use_python_logging_system = True
    G_LOGGER.module_severity = G_LOGGER.INFO if log.isEnabledFor(logging.DEBUG) else G_LOGGER.CRITICAL + 1
