"""A clip's first frame has only itself, or zeros, for history, so its 3D convolution is a 2D one."""

from halovae.exporters.lowerings.filters import OutputAndState, Site, emit_products, sliding_product
from halovae.exporters.rewrites.base import FilterRewrite


def _applies(site: Site) -> bool:
    return site.past is None and site.x.frame_count == 1


def _lower(site: Site) -> OutputAndState:
    weight = site.filter.weight
    # After zeros, only the last tap sees the frame. After copies of it, every tap does.
    one_tap = weight[:, :, -1:] if site.filter.zero_history else weight.sum(dim=2, keepdim=True)
    return emit_products(site, [sliding_product(one_tap, site.source_rows)])


REWRITE = FilterRewrite("first-frame", _applies, _lower)
