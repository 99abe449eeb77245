"""What the executor needs of a backend, and what several backends share."""

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from importlib.machinery import NamespaceLoader
from types import ModuleType
from typing import TypeAlias

import torch
from torch import Tensor

from halovae._util.devices import exact_products, full_precision, has_native_allocator, lacks_bfloat16
from halovae._util.overrides import attribute_set, shared_by_threads
from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Sizes, Stage, TensorSpec
from halovae.bundle.traits import PartName
from halovae.errors import BackendError
from halovae.runtime.backends.tuning import UNTUNED, BlockShape, Tuning
from halovae.runtime.planning.division import Geometry
from halovae.runtime.planning.footprint import UNFUSED, Footprint
from halovae.runtime.planning.plan import JoinedPrograms, PlanRequest

log = logging.getLogger("halovae")

_WITHOUT_CUDNN = "torch's convolutions are then slow, and take memory that `memory` does not count"

# Enqueues a stage on the backend's stream. It takes (inputs, outputs, scratch, the values of the manifest's symbols).
StageFunction: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Tensor, Sizes], None]


class KernelCheckError(BackendError):
    """A kernel has failed its check at load. The default choice of backend warns of that, and takes the next."""


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional package, or raises BackendError with the extra of halovae that installs it."""
    advice = f"install halovae with its [{extra}] extra"
    try:
        imported = importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise BackendError(f"cannot import {module} ({error}); {advice}") from error
    if isinstance(getattr(imported, "__loader__", None), NamespaceLoader):
        raise BackendError(f"cannot import {module} (only a plain folder has that name); {advice}")
    return imported


@dataclass(eq=False)
class Backend(ABC):
    """One way to run a bundle's stages. The constructor raises BackendError if it cannot run them on this device."""

    name: str
    bundle: Bundle
    device: torch.device
    memory: int | None = None  # the bytes that the caller allows on the device
    tuning: Tuning = UNTUNED

    needs_engines = False

    def __post_init__(self) -> None:
        self.require_ready(self.name, self.device)
        self.footprint = self.footprint_for(self.bundle, self.memory, self.tuning)
        # On the default stream TensorRT may synchronise the whole device, so a backend has a stream of its own.
        self.stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None
        self._loaded: dict[tuple[str, Limits | None], StageFunction] = {}  # by the stage's key and engine's limits
        self._weight_sizes: dict[str, Mapping[Hashable, int]] = {}  # by the stage's key

    @classmethod
    @abstractmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        """Raises BackendError, with the remedy, if the backend cannot run on `device` here, whatever the bundle."""

    @classmethod
    def footprint_for(cls, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> Footprint:
        """Returns how to count the backend's memory, if it has `memory` bytes. It needs no GPU."""
        return UNFUSED

    @classmethod
    def offline(cls, bundle: Bundle, part: PartName, memory: int | None) -> tuple[Footprint, JoinedPrograms | None]:
        """Returns what the planner must know to plan a clip where the backend cannot run."""
        return cls.footprint_for(bundle, memory), None

    @abstractmethod
    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        """Makes the function that runs a stage. Callers use `stage_function`, which loads each stage only once."""

    def tunable_widths(self) -> dict[str, bool]:
        """Returns the widths of the convolutions that can run as Winograd in space, and whether each is to."""
        return {}

    def tunable_blocks(self) -> dict[str, BlockShape]:
        """Returns the block of each kernel that the bundle needs, if it can be tuned."""
        return {}

    def channels_last(self, spec: TensorSpec) -> bool:
        """Whether the stages want this tensor with its channels last in memory."""
        return False

    def write_result(self, result: Tensor, band: Tensor, clamp: tuple[float, float] | None, not_finite: Tensor) -> None:
        """Copies a band of the last stage's output into `result`, and clamps it.

        It sets `not_finite` to 1 if the band holds NaN or infinity before the clamp.
        """
        extremes = torch.stack(band.aminmax())  # a NaN or an infinity anywhere shows in these two
        not_finite.masked_fill_(~extremes.isfinite().all(), 1)  # an `if` would make the host wait for the device
        result.copy_(band)
        if clamp is not None:
            result.clamp_(*clamp)

    def merger(self, target: Tensor, sources: Sequence[Tensor], lengths: Sequence[int]) -> Callable[[], None]:
        """Returns a function that merges the moments of bands, which have `lengths` lines, into those of their union.

        All the tensors are (2, frames, groups), and lie in one arena.
        """
        mean, variance = target
        weights = (mean.new_tensor(lengths) / sum(lengths)).view(-1, 1, 1)

        def merge() -> None:
            # The union's variance is the weighted mean of: each band's variance, plus its mean's squared deviation.
            means, variances = torch.stack(list(sources), dim=1)
            torch.sum(means * weights, dim=0, out=mean)
            deviations = means - mean
            torch.sum(variances.addcmul_(deviations, deviations).mul_(weights), dim=0, out=variance)

        return merge

    def cached_tensors(self) -> list[Tensor]:
        """Returns what the stages have read and the backend may yet drop. A CUDA graph must keep it alive."""
        return []

    def limits(self, part: PartName, geometry: Geometry) -> Limits | None:
        """Returns the limits of the engines that will serve this size, or None if the backend has no engines."""
        return None

    def joined_programs(self, part: PartName, still: bool) -> JoinedPrograms | None:
        """Returns the backend's variant of a part's programs, if it has one. Each call must return the same object."""
        return None

    def predicted_footprint(self, part: PartName, limits: Limits | None) -> Footprint:
        """Returns how to count the memory of a part, as nearly as is known with nothing loaded."""
        return self.footprint

    def exact_footprint(self, request: PlanRequest) -> Footprint:
        """Returns how to count the memory of a request that is about to run. It loads what it needs to know that."""
        return request.footprint

    def held_scratch_bytes(self) -> int:
        """Returns the scratch that the backend keeps on the device between calls, outside torch's allocator."""
        return 0

    def trim_scratch(self, most_bytes: int) -> None:  # noqa: B027 (most backends keep none)
        """Gives that scratch back, if there is more of it than `most_bytes`."""

    def end_chunk(self) -> None:  # noqa: B027 (most backends have nothing to do)
        """Is called once all of a chunk's work has been enqueued. It must not raise."""

    def stage_function(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        if (key, limits) not in self._loaded:
            self._weight_sizes[key] = self.footprint.weights(stage)
            self._loaded[key, limits] = self.load(key, stage, limits)
        return self._loaded[key, limits]

    def prepare_stages(self, stages: Mapping[str, Stage], has_neighbours: bool) -> None:  # noqa: B027 (most need not)
        """Does for all of a plan's stages at once what would take longer one by one, before they are loaded."""

    def weight_bytes(self, besides: tuple[Mapping[str, Stage], Limits | None] = ({}, None)) -> int:
        """Returns the bytes of the loaded stages' weights.

        `besides` is some stages and their limits. The weights that those need are left out of the count.
        """
        excluded, excluded_limits = besides
        held: dict[tuple[Hashable, Limits | None], int] = {}
        for key, limits in self._loaded:
            if key not in excluded or limits != excluded_limits:
                held |= {(name, limits): nbytes for name, nbytes in self._weight_sizes[key].items()}
        for key, stage in excluded.items():  # the other stages may share weights with these
            if key not in self._weight_sizes:
                self._weight_sizes[key] = self.footprint.weights(stage)
            for name in self._weight_sizes[key]:
                held.pop((name, excluded_limits), None)
        return sum(held.values())

    def release(self) -> None:
        """Unloads all stages, once the device has finished with them."""
        if self.stream is not None:
            self.stream.synchronize()
        self._loaded.clear()


class StageSettings:
    """The settings of torch under which stages run. A host may have chosen others, for its own model."""

    def __init__(self, dtypes: Collection[str], device: torch.device, memory: int | None) -> None:
        is_on_a_gpu = device.type == "cuda"
        self._may_round_float32 = is_on_a_gpu
        self._forbids_timing = is_on_a_gpu and not _may_time_convolutions(memory)
        if "bfloat16" in dtypes and lacks_bfloat16(device):
            log.warning("%s has no bfloat16, and %s; export with --dtype float32", device, _WITHOUT_CUDNN)
        elif is_on_a_gpu and not torch.backends.cudnn.enabled:
            log.warning("this program has set torch.backends.cudnn.enabled to False, and %s", _WITHOUT_CUDNN)

    @contextmanager
    def applied(self, stage: Stage) -> Iterator[None]:
        precision = full_precision if self._may_round_float32 and not stage.has_half_ports else exact_products
        with precision(), _untimed_convolutions() if self._forbids_timing else nullcontext():
            yield


def _may_time_convolutions(memory: int | None) -> bool:
    """Returns whether cuDNN may time its algorithms, if the host asks for that with `torch.backends.cudnn.benchmark`.

    The search takes as much workspace as the device can supply, whatever the budget. It does not go together with
    cudaMallocAsync. On ROCm, the same setting starts MIOpen's exhaustive search.
    """
    return memory is None and has_native_allocator() and torch.version.hip is None


@shared_by_threads
@contextmanager
def _untimed_convolutions() -> Iterator[None]:
    with attribute_set(torch.backends.cudnn, "benchmark", False) if torch.backends.cudnn.benchmark else nullcontext():
        yield
