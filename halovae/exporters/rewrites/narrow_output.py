"""A convolution to very few channels applies all its time taps to each frame at once, and caches the results.

The multiplications are the same. But each frame is read once, kernels waste less on padding the output channels, and
the cache shrinks from the input's width to three times the output's.
"""

from dataclasses import replace

from halovae.exporters.lowerings.filters import Site, finish, prepare
from halovae.exporters.rewrites.base import FilterRewrite
from halovae.exporters.trace.tracer import Traced


def _applies(site: Site) -> bool:
    filter = site.filter
    outputs, inputs = filter.weight.shape[:2]
    causal = site.memory == filter.taps - 1 > 0
    return causal and filter.stride[0] == 1 and filter.taps * outputs <= min(inputs, 48) and not filter.shuffle


def _lower(site: Site) -> tuple[Traced, Traced | None]:
    filter, tracer = site.filter, site.x.tracer
    each_frame = replace(site, past=None, memory=0)
    (operand,), _ = prepare(each_frame, [each_frame.sources[:, None]])
    shares = site.graph.conv(operand, filter.weight.movedim(2, 0).flatten(0, 1), None, filter.stride[1], filter.pads)
    _, state = prepare(replace(site, x=tracer.clip(shares)), [])
    # Output frame t sums, over the taps, that tap's share of the window's frame t + tap.
    mix = site.window.unfold(0, filter.taps, 1).flatten(1)
    earlier = [] if site.past is None else [tracer.settle(site.past)]
    return finish(site, [*earlier, shares], mix), state


REWRITE = FilterRewrite("narrow-output", _applies, _lower)
