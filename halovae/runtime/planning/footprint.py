"""What a backend needs for a stage, besides the stage's inputs and outputs."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Self

from halovae.bundle.engine_records import Build
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Manifest, Sizes, Stage, evaluate
from halovae.bundle.traits import PartName

_FIXED_BYTES = 8 * 2**20  # that TensorRT-RTX sets aside in an engine with a convolution, however small its tensors


class Footprint:
    """The manifest's estimate, which is for a backend that fuses nothing and gives each stage weights of its own."""

    needs_slices = True  # a sliced stage must be given a few lines at a time, or its scratch would be too large
    pooled_scratch = False  # the stages allocate no scratch of their own, so the executor must give it to them
    takes_long_chunks = False  # it can run the long programs. They cost their weights again, unless stages share them.
    takes_strided_halos = False  # a stage can read a halo's lines in the messages that brought them
    # If asking this footprint about a stage loads that stage: one that predicts the same figures with nothing loaded.
    prediction: "Footprint | None" = None

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        """Returns the most that is alive inside the stage at once."""
        return max(evaluate(size, sizes) for size in stage.scratch)

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        """Returns the elements of the stage's largest tensor."""
        return max(evaluate(size, sizes) for size in stage.largest)

    def weights(self, stage: Stage) -> Mapping[Hashable, int]:
        """Returns the bytes of a stage's weights, by a name for each piece. Pieces of one name are shared."""
        return {stage.graph: stage.weight_bytes}

    def scratch_remedy(self, budget: int) -> str | None:
        """Returns what the user can do if it is the scratch that does not fit, apart from what helps any backend."""
        return None


class SharedWeights(Footprint):
    """The footprint of a backend that works on torch's tensors, and so holds a weight once for all its stages."""

    takes_long_chunks = True
    takes_strided_halos = True

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    def weights(self, stage: Stage) -> Mapping[Hashable, int]:
        return {name: self.bundle.file_size(name) for name in stage.weights}


UNFUSED = Footprint()


class RecordedScratch(Footprint):
    """Scales the scratch that a build recorded. Apart from a fixed part, it grows as the largest tensor does."""

    pooled_scratch = True

    def __init__(self, unknown_share: float = 1.0) -> None:
        """A stage that has no figure counts as `unknown_share` of the manifest's estimate."""
        self._unknown_share = unknown_share
        # By the stage's graph: each recorded scratch, with the elements of the largest tensor in that call.
        self._figures: dict[str, list[tuple[int, int]]] = defaultdict(list)

    @classmethod
    def of(cls, build: Build, manifest: Manifest, part: PartName) -> Self:
        footprint = cls()
        exported, limits = manifest.parts[part], build.limits[part]
        footprint.takes_long_chunks = limits.chunk_length > 1
        for key, stage in limits.stages(exported).items():
            footprint.add(stage, limits.largest_sizes(manifest, exported, stage), build.engines[part][key].scratch)
        return footprint

    def add(self, stage: Stage, sizes: Sizes, scratch_bytes: int | None) -> None:
        if scratch_bytes is not None:
            self._figures[stage.graph].append((scratch_bytes, self.largest_tensor(stage, sizes)))

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        if stage.graph not in self._figures:
            return int(self._unknown_share * super().scratch_bytes(stage, sizes))
        most, elements = 0, self.largest_tensor(stage, sizes)
        for recorded_bytes, recorded_elements in self._figures[stage.graph]:
            fixed = min(_FIXED_BYTES, recorded_bytes // 2)
            most = max(most, fixed + (recorded_bytes - fixed) * elements // recorded_elements)
        return most
