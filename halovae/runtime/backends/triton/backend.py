"""The triton backend. Triton and onnx_ir are optional, so the modules that need them are imported where used."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from halovae._util.devices import exact_products
from halovae.bundle.engine_records import Limits
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage, TensorSpec
from halovae.bundle.traits import PartName
from halovae.errors import BackendError
from halovae.runtime.backends.base import Backend, StageFunction, StageSettings, require
from halovae.runtime.backends.tuning import UNTUNED, BlockShape, Tuning
from halovae.runtime.planning.plan import JoinedPrograms

if TYPE_CHECKING:
    from halovae.runtime.backends.triton.footprint import FusedFootprint

_OLDEST_TRITON = (3, 6)


def require_triton(device: torch.device) -> None:
    """Raises BackendError unless Triton can run kernels on `device`."""
    require("onnx_ir", extra="triton")
    try:
        import triton
    except ImportError as error:
        raise BackendError(
            f"cannot import triton ({error}); on Linux it comes with a CUDA or ROCm build of torch, "
            "and on Windows with `pip install triton-windows`"
        ) from error
    major, minor = triton.__version__.split(".")[:2]
    if (int(major), int(minor)) < _OLDEST_TRITON:
        raise BackendError(f"Triton 3.6 or later is needed, found {triton.__version__}; upgrade torch, which brings it")
    interpreted = triton.knobs.runtime.interpret
    if device.type == "cuda" and interpreted:
        raise BackendError("TRITON_INTERPRET is set, so the kernels would run on the CPU; unset it")
    in_interpreter = device.type == "cpu" and interpreted
    if device.type != "cuda" and not in_interpreter:
        raise BackendError(
            f"triton needs a CUDA device, and this is {device}; on a CPU use onnxruntime, "
            "or set TRITON_INTERPRET=1 to try the kernels in Triton's slow interpreter"
        )


def require_fused_operators(bundle: Bundle) -> None:
    if not bundle.manifest.is_fused:
        raise BackendError(
            f"{bundle.quoted} has format {bundle.manifest.format}, which lacks the fused operators that triton runs; "
            f"a new export is faster on a GPU, so {bundle.export_again}"
        )


class Triton(Backend):
    footprint: "FusedFootprint"

    def __post_init__(self) -> None:
        bundle, device = self.bundle, self.device
        require_fused_operators(bundle)  # this comes first, since no installation can make up for it
        super().__post_init__()
        from halovae.runtime.backends.torch.weights import DeviceWeights
        from halovae.runtime.backends.triton.check import check_kernels

        if self.memory is None and device.type == "cuda":
            whole_card = torch.cuda.get_device_properties(device).total_memory
            self.footprint = self.footprint_for(bundle, whole_card, self.tuning)
        self._handover: list[Tensor] = []
        self._graphs = self.footprint.graphs  # shared, so that each graph is read once
        self._joined: dict[tuple[PartName, bool], JoinedPrograms] = {}
        self._weights = DeviceWeights(device)
        self._settings = StageSettings(bundle.manifest.dtypes.values(), device, self.memory)
        with exact_products():
            self.kernel_errors = check_kernels(self._graphs, device)

    @classmethod
    def require_ready(cls, name: str, device: torch.device) -> None:
        require_triton(device)

    @classmethod
    def footprint_for(cls, bundle: Bundle, memory: int | None = None, tuning: Tuning = UNTUNED) -> "FusedFootprint":
        from halovae.runtime.backends.triton.footprint import FusedFootprint

        require_fused_operators(bundle)
        return FusedFootprint(bundle, memory, tuning)

    @classmethod
    def offline(cls, bundle: Bundle, part: PartName, memory: int | None) -> tuple["FusedFootprint", JoinedPrograms]:
        footprint = cls.footprint_for(bundle, memory)
        return footprint, footprint.graphs.joined(part, bundle.manifest.parts[part].all_programs)

    def joined_programs(self, part: PartName, still: bool) -> JoinedPrograms:
        if (part, still) not in self._joined:
            exported = self.bundle.manifest.parts[part]
            programs = exported.for_stills().programs[:1] if still else exported.all_programs
            self._joined[part, still] = self._graphs.joined(part, programs)
        return self._joined[part, still]

    def tunable_widths(self) -> dict[str, bool]:
        return self._graphs.tunable_widths()

    def tunable_blocks(self) -> dict[str, BlockShape]:
        from halovae.runtime.backends.triton import blocks

        stages = [stage for part in self.bundle.manifest.parts.values() for stage in part.stages.values()]
        operators = [step.operator for stage in stages for step in self._graphs.of(stage).steps]
        shapes = blocks.shapes_for(self.tuning)
        return {kernel: shapes[kernel] for kernel in blocks.kernels_of(operators)}

    def channels_last(self, spec: TensorSpec) -> bool:
        return len(spec.shape) == 4

    def prepare_stages(self, stages: Mapping[str, Stage], has_neighbours: bool) -> None:
        from halovae.runtime.backends.triton.compiling import compile_in_parallel

        if self.device.type == "cuda":
            new_stages = [stage for key, stage in stages.items() if (key, None) not in self._loaded]
            compile_in_parallel(map(self._graphs.of, new_stages), self.tuning, has_neighbours)

    def load(self, key: str, stage: Stage, limits: Limits | None) -> StageFunction:
        from halovae.runtime.backends.triton.stage import FusedStage

        self.bundle.verify_weights(stage)
        function = FusedStage(self._graphs.of(stage), self._weights, self.device, self._handover, self.tuning)
        return self._settings.applied(stage)(function)

    def write_result(self, result: Tensor, band: Tensor, clamp: tuple[float, float] | None, not_finite: Tensor) -> None:
        from halovae.runtime.backends.triton.kernels.copy import store_result

        store_result(result, band, clamp, not_finite)

    def merger(self, target: Tensor, sources: Sequence[Tensor], lengths: Sequence[int]) -> Callable[[], None]:
        from halovae.runtime.backends.triton.kernels.merge import merger

        return merger(target, sources, lengths)

    def cached_tensors(self) -> list[Tensor]:
        from halovae.runtime.backends.triton.kernels.common import live_tables

        return live_tables()

    def end_chunk(self) -> None:
        self._handover.clear()  # a chunk that fails may leave some

    def release(self) -> None:
        from halovae.runtime.backends.triton.kernels.common import release_tables

        super().release()
        self._weights.clear()
        release_tables()
