"""Lists the rewrites, and lays the chosen ones over the plain lowerings."""

from collections.abc import Callable, Collection
from functools import partial

from halovae.bundle.manifest import SPATIAL_WINOGRAD
from halovae.exporters.lowerings.filters import OutputAndState, Site, lower_directly
from halovae.exporters.lowerings.table import PLAIN_LOWERINGS
from halovae.exporters.rewrites import folds, taps
from halovae.exporters.trace.tracer import Lowerings
from halovae.models.nn.layers import CausalAttention, FrameAttention, NearestUp, ShuffleUp
from halovae.models.nn.segment_layers import RepeatUp, SegmentAttention

WINOGRAD_4 = "winograd-4"  # the long programs exist for its sake

# Each is a test of a site, and a lowering. A filter takes the first whose test it passes, so the best come first.
_FILTER_REWRITES: dict[str, tuple[Callable[[Site], bool], Callable[[Site], OutputAndState]]] = {
    "narrow-output": (taps.has_narrow_output, taps.lower_narrow_output),
    "first-frame": (taps.is_first_frame, taps.lower_first_frame),
    WINOGRAD_4: (partial(taps.suits_winograd, 4), partial(taps.lower_winograd, 4)),
    "winograd-2": (partial(taps.suits_winograd, 2), partial(taps.lower_winograd, 2)),
}
# Each of these replaces the lowerings of some layers, for all of their calls.
_LAYER_REWRITES: dict[str, dict[object, Callable[..., object]]] = {
    "nearest-fold": {NearestUp.forward: folds.lower_nearest_up, RepeatUp.forward: folds.lower_repeat_up},
    "shuffle-fold": {ShuffleUp.forward: folds.lower_shuffle_up},
    "attention-fold": {
        FrameAttention.forward: folds.lower_frame_attention,
        CausalAttention.forward: folds.lower_causal_attention,
        SegmentAttention.forward: folds.lower_segment_attention,
    },
}
REWRITES: tuple[str, ...] = (*_FILTER_REWRITES, *_LAYER_REWRITES, SPATIAL_WINOGRAD)


def lowerings_with(rewrites: Collection[str]) -> Lowerings:
    """Returns the lowerings that use the rewrites with these names."""
    functions = dict(PLAIN_LOWERINGS)
    for name in rewrites:
        functions |= _LAYER_REWRITES.get(name, {})

    def lower_filter(site: Site) -> OutputAndState:
        for name, (applies, lower) in _FILTER_REWRITES.items():
            if name in rewrites and applies(site):
                return lower(site)
        return lower_directly(site)

    return Lowerings(functions, lower_filter)
