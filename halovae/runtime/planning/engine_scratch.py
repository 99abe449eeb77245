"""Predicts engines' scratch from the figures that their builder stated. It needs neither TensorRT nor a GPU."""

from collections import defaultdict
from typing import NamedTuple, Self

from halovae.bundle.engine_records import Build
from halovae.bundle.manifest import Manifest, Stage
from halovae.bundle.sizes import Sizes
from halovae.bundle.traits import PartName
from halovae.runtime.planning.footprint import Footprint

_FIXED_BYTES = 8 * 2**20  # that TensorRT-RTX sets aside in an engine with a convolution, however small its tensors


class _Figure(NamedTuple):
    scratch_bytes: int
    elements: int  # of the stage's largest tensor, in the call that the figure is for


class RecordedScratch(Footprint):
    """Apart from a fixed part, an engine's scratch grows as its largest tensor does."""

    pooled_scratch = True

    def __init__(self, unknown_share: float = 1.0) -> None:
        """A stage that has no figure counts as `unknown_share` of the manifest's estimate."""
        self._unknown_share = unknown_share
        self._figures: dict[str, list[_Figure]] = defaultdict(list)  # by the stage's graph

    @classmethod
    def of(cls, build: Build, manifest: Manifest, part: PartName) -> Self:
        footprint = cls()
        exported = manifest.parts[part]
        for key, stage in exported.stages_of(exported.programs).items():
            footprint.add(stage, build.limits[part].sizes(manifest, stage), build.engines[part][key].scratch)
        return footprint

    def add(self, stage: Stage, sizes: Sizes, scratch_bytes: int | None) -> None:
        if scratch_bytes is not None:
            self._figures[stage.graph].append(_Figure(scratch_bytes, self.largest_tensor(stage, sizes)))

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        if stage.graph not in self._figures:
            return int(self._unknown_share * super().scratch_bytes(stage, sizes))
        elements = self.largest_tensor(stage, sizes)
        return max(_scaled(figure, elements) for figure in self._figures[stage.graph])


def _scaled(figure: _Figure, elements: int) -> int:
    fixed = min(_FIXED_BYTES, figure.scratch_bytes // 2)
    return fixed + (figure.scratch_bytes - fixed) * elements // figure.elements
