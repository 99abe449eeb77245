"""A clip's first frame has only itself, or zeros, for history: its 3D convolution is a 2D one."""

from halovae.exporters.lowerings.filters import Site, run_products, sliding
from halovae.exporters.rewrites.base import FilterRewrite
from halovae.exporters.trace.tracer import Traced


def _applies(site: Site) -> bool:
    return site.past is None and site.x.shape[2] == 1


def _lower(site: Site) -> tuple[Traced, Traced | None]:
    weight = site.filter.weight
    folded = weight[:, :, -1:] if site.filter.zero_history else weight.sum(2, keepdim=True)
    return run_products(site, [sliding(folded, site.sources)])


REWRITE = FilterRewrite("first-frame", _applies, _lower)
