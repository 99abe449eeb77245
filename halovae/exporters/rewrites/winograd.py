"""Winograd's F(m, 3) along time: m frames from m + 2 two-dimensional convolutions, not 3m.

Legal for three taps and time stride 1. The transforms are sums of whole frames, so they never touch a halo.
"""

from functools import cache, partial

import torch
from torch import Tensor

from halovae.exporters.lowerings.filters import Product, Site, run_products
from halovae.exporters.rewrites.base import FilterRewrite
from halovae.exporters.trace.tracer import Traced

# The points for m = 4 amplify rounding 2.5 times on unrelated frames, where the customary 0, 1, -1, 2, -2 amplify it
# 3.3 times.
_POINTS = {2: (1.0, 0.0, -1.0), 4: (1.0, 0.0, -0.75, 0.5, -2.0)}
_MIN_CHANNELS = 8  # on fewer inputs, the output transform costs more than the multiplications saved


@cache
def matrices(size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The transforms of inputs, taps and products: y = products @ ((taps @ w) * (inputs @ x))."""

    def powers(count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS[size]]
        return torch.tensor([*rows, [0.0] * (count - 1) + [1.0]], dtype=torch.float64)

    inputs = torch.linalg.inv(powers(size + 2)).T
    inputs[inputs.abs() < 1e-12] = 0
    gain = inputs.abs().sum(1, keepdim=True)  # moved to the taps, so that no input grows
    return inputs / gain, powers(3) * gain, powers(size).T


def _applies(size: int, site: Site) -> bool:
    filter = site.filter
    if filter.taps != 3 or filter.stride[0] != 1 or filter.weight.shape[1] < _MIN_CHANNELS:
        return False
    # Products can outgrow the result, so float16 needs an input that a norm has bounded.
    if site.graph.dtype == torch.float16 and site.x.pending.norm == "none":
        return False
    return (len(site.window) - 2) % size == 0


def _lower(size: int, site: Site) -> tuple[Traced, Traced | None]:
    to_inputs, to_taps, from_products = matrices(size)
    weights = torch.einsum("pt,oitrc->poirc", to_taps.to(site.filter.weight.device), site.filter.weight)
    reads = to_inputs @ site.window.unfold(0, size + 2, size).transpose(1, 2)  # (blocks, points, sources)
    blocks, points = reads.shape[:2]
    mix = torch.block_diag(*[from_products] * blocks)  # a column for each block and point
    if site.graph.planar:  # as on a CPU, where one grouped convolution is the faster
        return run_products(site, [Product(reads, weights.flatten(0, 1), groups=points)], mix)
    products = [Product(reads[:, point, None], weights[point]) for point in range(points)]
    return run_products(site, products, mix.unflatten(1, (blocks, points)).transpose(1, 2).flatten(1))


FOUR_FRAMES = FilterRewrite("winograd-4", partial(_applies, 4), partial(_lower, 4))
TWO_FRAMES = FilterRewrite("winograd-2", partial(_applies, 2), partial(_lower, 2))
