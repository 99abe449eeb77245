"""What a backend needs for a stage besides the stage's inputs and outputs."""

from collections.abc import Iterable

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.bundle.sizes import Sizes, evaluate


class Footprint:
    """The manifest's estimate, which is for a backend that fuses nothing and gives each stage weights of its own."""

    needs_slices = True  # a sliced stage must be given a few lines at a time, or its scratch would be too large

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        """The most that is alive inside the stage at once."""
        return max(evaluate(size, sizes) for size in stage.scratch)

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        """In elements."""
        return max(evaluate(size, sizes) for size in stage.largest)

    def weight_bytes(self, stages: Iterable[Stage]) -> int:
        """On the device, with all of these stages loaded."""
        return sum(stage.weight_bytes for stage in stages)


class SharedWeights(Footprint):
    """For a backend that holds each weight file once, however many stages read it."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    def weight_bytes(self, stages: Iterable[Stage]) -> int:
        return sum(map(self.bundle.file_size, {name for stage in stages for name in stage.weights}))


UNFUSED = Footprint()
