"""Lists the rewrites, and lays the chosen ones over the plain lowerings."""

from collections.abc import Collection

from halovae.bundle.manifest import SPATIAL_WINOGRAD
from halovae.exporters.lowerings.filters import OutputAndState, Site, lower_directly
from halovae.exporters.lowerings.table import PLAIN_LOWERINGS
from halovae.exporters.rewrites import attention_fold, first_frame, narrow_output, nearest_fold, shuffle_fold, winograd
from halovae.exporters.trace.tracer import Lowerings

_LAYER_REWRITES = (nearest_fold.REWRITE, shuffle_fold.REWRITE, attention_fold.REWRITE, attention_fold.CAUSAL_REWRITE)
# A filter takes the first of these that applies to it, so the best come first.
_FILTER_REWRITES = (narrow_output.REWRITE, first_frame.REWRITE, winograd.FOUR_FRAMES, winograd.TWO_FRAMES)

# All their names, in the order in which manifests and messages list them.
REWRITES: tuple[str, ...] = (
    first_frame.REWRITE.name,
    nearest_fold.REWRITE.name,
    shuffle_fold.REWRITE.name,
    winograd.FOUR_FRAMES.name,
    winograd.TWO_FRAMES.name,
    SPATIAL_WINOGRAD,
    narrow_output.REWRITE.name,
    attention_fold.REWRITE.name,
)


def lowerings_with(rewrites: Collection[str]) -> Lowerings:
    """Returns the lowerings that use the rewrites with these names."""
    rewritten = {rewrite.forward: rewrite.lower for rewrite in _LAYER_REWRITES if rewrite.name in rewrites}

    def lower_filter(site: Site) -> OutputAndState:
        for rewrite in _FILTER_REWRITES:
            if rewrite.name in rewrites and rewrite.applies(site):
                return rewrite.lower(site)
        return lower_directly(site)

    return Lowerings(functions=PLAIN_LOWERINGS | rewritten, filter=lower_filter)
