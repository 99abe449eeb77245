"""`halovae.build`: TensorRT engines for a bundle's stages, through Polygraphy."""

import hashlib
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from filelock import FileLock, Timeout

from halovae._util.files import sha256, write_atomically, writing
from halovae._util.progress import progress
from halovae._util.units import format_bytes, parse_bytes
from halovae.bundle.engine_records import Build, Engine, Limits
from halovae.bundle.folder import ENGINES, Bundle
from halovae.bundle.graphs import read_inlined
from halovae.bundle.manifest import Manifest, Part, Stage
from halovae.bundle.records import digest, write_record
from halovae.bundle.traits import PartName
from halovae.errors import BackendError, InputError, optional_dependencies
from halovae.runtime.backends.base import require
from halovae.runtime.backends.names import TENSORRT_MODULES, TENSORRT_RTX
from halovae.runtime.backends.tensorrt.library import gpu_name, logger_for, tensor_format
from halovae.runtime.planning.division import Division
from halovae.runtime.planning.plan import RankPlan
from halovae.runtime.planning.planner import plan_offline

log = logging.getLogger("halovae")

Profile = dict[str, tuple[tuple[int, ...], tuple[int, ...]]]  # each input's least and greatest shape

# One stream lets an engine reuse the most scratch. Without TF32, float32 is float32.
_OPTIONS = {"max_aux_streams": 0, "tf32": False}


def build(
    bundle: str | os.PathLike[str],
    *,
    backend: str,
    max_size: tuple[int, int],
    gpus: int = 1,
    tiles: int | None = None,
    memory: int | str | None = None,
    strategy: str = "exact",
) -> None:
    """Builds engines for frames up to `max_size` (height, width), tuned for the bands that `gpus` GPUs will run.

    Engines that are already there and intact are kept, so an interrupted build resumes.
    """
    if backend not in TENSORRT_MODULES:
        raise InputError(f"engines are built for {' or '.join(TENSORRT_MODULES)}, not for {backend!r}")
    if gpus < 1 or (tiles is not None and tiles < 1):
        raise InputError(f"`gpus` and `tiles` must be at least 1, found {gpus} and {tiles}")
    opened = Bundle(bundle)
    manifest, budget = opened.manifest, None if memory is None else parse_bytes(memory)
    division = Division(manifest, strategy, gpus, tiles)
    plans = {part: plan_offline(division, part, max_size, budget) for part in manifest.parts}
    limits = {part: _limits(plan) for part, plan in plans.items()}
    builder = _Builder(opened, backend)
    for part, plan in plans.items():
        log.info("%s: %s, about %s per GPU", part, plan.arrangement, format_bytes(plan.device_bytes))

    engines: dict[PartName, dict[str, Engine]] = {part: {} for part in plans}
    total = sum(len(plan.stages) for plan in plans.values())
    with writing(builder.folder), _exclusive(builder.folder), progress("build", total, "engines") as advance:
        for part, plan in plans.items():
            for key, stage in plan.stages.items():
                engines[part][key] = builder.engine(stage, profile(manifest, plan.part, stage, limits[part]))
                advance(1)
        record = Build(
            format=manifest.format,
            backend=backend,
            version=builder.version,
            gpu=builder.gpu,
            max_size=max_size,
            gpus=gpus,
            tiles=tiles,
            memory=budget,
            strategy=strategy,
            limits=limits,
            engines=engines,
        )
        height, width = max_size
        write_record(builder.folder / f"{height}x{width}-{gpus}gpu-{strategy}-{builder.target_hash}.json", record)


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    """Locks the folder against other builds. Any partial file in it is then from one that was killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        log.info("waiting for another build in %s", folder)
        held = lock.acquire()
    with held:
        for path in folder.glob(".*.partial.*"):
            path.unlink()
        yield


def _limits(plan: RankPlan) -> Limits:
    geometry = plan.geometry
    return Limits(geometry.full, geometry.across, plan.band_lines, plan.slice_lines, geometry.batch)


def profile(manifest: Manifest, part: Part, stage: Stage, limits: Limits) -> Profile:
    fewest_lines = 1 if part.banded else part.min_side
    most_lines = limits.slice if stage.sliced else limits.band
    least = manifest.sizes(fewest_lines, across=part.min_side, full=part.min_side)
    most = manifest.sizes(most_lines, limits.across, limits.full, limits.batch)
    return {port: (spec.resolve(least), spec.resolve(most)) for port, spec in stage.input_ports.items()}


class _Builder:
    def __init__(self, bundle: Bundle, backend: str) -> None:
        self.bundle, self.backend, self.rtx = bundle, backend, backend == TENSORRT_RTX
        self.folder = bundle.path / ENGINES / backend
        self.trt = require(TENSORRT_MODULES[backend], backend)
        self.version: str = self.trt.__version__
        major, minor = (int(number) for number in self.version.split(".")[:2])
        if not self.rtx and (major, minor) < (10, 9):
            raise BackendError(f"TensorRT 10.9 or later is needed, found {self.version}")
        if not self.rtx and not torch.cuda.is_available():
            raise BackendError("tensorrt builds on the GPU that it is for, and there is none; tensorrt-rtx needs none")
        self.gpu = None if self.rtx else gpu_name(torch.device("cuda"))
        self.target_hash = digest([self.version, self.gpu])[:8]

    def engine(self, stage: Stage, shapes: Profile) -> Engine:
        """An engine's name is a hash of all that went into it, and then a hash of its content."""
        formats = {name: tensor_format(self.trt, spec).name for name, spec in stage.ports.items()}
        key = digest([stage.graph, shapes, formats, _OPTIONS, self.version, self.gpu])[:20]
        for path in self.folder.glob(f"{key}-*.engine"):
            content_hash = sha256(path)
            if path == self._path(key, content_hash):
                return self._record(path, content_hash)
            path.unlink()  # it is damaged

        data = self._build(stage, shapes)
        content_hash = hashlib.sha256(data).hexdigest()
        path = self._path(key, content_hash)
        write_atomically(path, data)
        return self._record(path, content_hash)

    def _path(self, key: str, content_hash: str) -> Path:
        return self.folder / f"{key}-{content_hash[:12]}.engine"

    def _record(self, path: Path, content_hash: str) -> Engine:
        return Engine(path.relative_to(self.bundle.path).as_posix(), content_hash)

    def _build(self, stage: Stage, shapes: Profile) -> bytes:
        """Builds in a thread: on the main one, Ctrl-C would be raised inside the logger, and swallowed there."""
        _prepare_polygraphy(self.rtx, logger_for(self.trt))
        device = -1 if self.rtx else torch.cuda.current_device()  # -1 selects none
        with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
            return thread.submit(self._compile, stage, shapes).result()

    def _compile(self, stage: Stage, shapes: Profile) -> bytes:
        from polygraphy.backend import trt as polygraphy
        from polygraphy.exception import PolygraphyException

        ranges = polygraphy.Profile()
        for name, (least, most) in shapes.items():
            ranges.add(name, min=least, opt=most, max=most)
        # TensorRT-RTX times no kernels. A timing cache that is missing or damaged counts as empty.
        timings = None if self.rtx else str(self.folder / f"timing-{self.target_hash}.cache")
        # For both TensorRTs: CreateConfigRTX would leave TF32 on.
        config = polygraphy.CreateConfig(profiles=[ranges], load_timing_cache=timings, **_OPTIONS)
        errors = logger_for(self.trt).errors
        errors.clear()
        try:
            builder, network = polygraphy.create_network(strongly_typed=True)
            parser = self.trt.OnnxParser(network, logger_for(self.trt))
            path, specs = self.bundle.graph(stage), stage.ports
            # TensorRT would inline the functions itself, but warn of the names that they repeat.
            if not parser.parse(ir.to_proto(read_inlined(path)).SerializeToString(), str(path)):
                raise PolygraphyException("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
            inputs = [network.get_input(index) for index in range(network.num_inputs)]
            outputs = [network.get_output(index) for index in range(network.num_outputs)]
            for tensor in inputs + outputs:
                tensor.allowed_formats = 1 << int(tensor_format(self.trt, specs[tensor.name]))  # a bit mask
            parsed = (builder, network, parser)
            return bytes(polygraphy.engine_bytes_from_network(parsed, config, save_timing_cache=timings))
        except PolygraphyException as error:
            reason = "; ".join(dict.fromkeys(errors)) or " ".join(str(error).split())
            raise BackendError(f"{self.backend} could not build {stage.title}: {reason}") from error


def _prepare_polygraphy(rtx: bool, logger: Any) -> None:
    """Polygraphy chooses between the two TensorRTs once, when it is first imported."""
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
