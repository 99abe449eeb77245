"""What a backend needs for a stage, besides the stage's inputs and outputs."""

from collections.abc import Iterable

from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Stage
from halovae.bundle.sizes import Sizes, evaluate


class Footprint:
    """The manifest's estimate, which is for a backend that fuses nothing and gives each stage weights of its own."""

    needs_slices = True  # a sliced stage must be given a few lines at a time, or its scratch would be too large
    pooled_scratch = False  # the stages allocate no scratch of their own, so the executor must give it to them

    def scratch_bytes(self, stage: Stage, sizes: Sizes) -> int:
        """Returns the most that is alive inside the stage at once."""
        return max(evaluate(size, sizes) for size in stage.scratch)

    def largest_tensor(self, stage: Stage, sizes: Sizes) -> int:
        """Returns the elements of the stage's largest tensor."""
        return max(evaluate(size, sizes) for size in stage.largest)

    def weight_bytes(self, stages: Iterable[Stage]) -> int:
        """Returns what the weights take on the device when all of these stages are loaded."""
        return sum(stage.weight_bytes for stage in stages)

    def scratch_remedy(self, budget: int) -> str | None:
        """Returns what the user can do if it is the scratch that does not fit, apart from what helps any backend."""
        return None


class SharedWeights(Footprint):
    """The footprint of a backend that holds each weight file once, however many stages read it."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle

    def weight_bytes(self, stages: Iterable[Stage]) -> int:
        files = {name for stage in stages for name in stage.weights}
        return sum(self.bundle.file_size(name) for name in files)


UNFUSED = Footprint()
