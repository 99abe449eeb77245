"""Winograd's F(m, 3) along time makes a block of m frames with m + 2 two-dimensional convolutions, not 3m.

It holds for three taps and a time stride of 1. Frames and taps are each transformed to m + 2 "points", each point takes
one convolution, and a third transform makes the output frames. The transforms only add frames pixel by pixel, so they
never need a halo.
"""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from halovae.exporters.lowerings.filters import OutputAndState, Product, Site, emit_products
from halovae.exporters.rewrites.base import FilterRewrite

_TAPS = 3
# These are the finite points for each m; the last point is infinity. Those for m = 4 amplify rounding 2.5 times on
# unrelated frames, where the customary 0, 1, -1, 2, -2 amplify it 3.3 times.
_POINTS = {2: (1.0, 0.0, -1.0), 4: (1.0, 0.0, -0.75, 0.5, -2.0)}
_MIN_CHANNELS = 8  # on fewer inputs, the output transform costs more than the multiplications saved


class Transforms(NamedTuple):
    """The matrices for which y = outputs @ ((taps @ w) * (inputs @ x))."""

    inputs: Tensor  # (points, m + 2 frames)
    taps: Tensor  # (points, 3)
    outputs: Tensor  # (m frames, points)


@cache
def transforms(block_frames: int) -> Transforms:
    def powers(count: int) -> Tensor:
        """Returns the matrix that evaluates a polynomial of `count` coefficients at every point."""
        finite = [[point**power for power in range(count)] for point in _POINTS[block_frames]]
        at_infinity = [0.0] * (count - 1) + [1.0]
        return torch.tensor([*finite, at_infinity], dtype=torch.float64)

    inputs = torch.linalg.inv(powers(block_frames + 2)).T
    inputs[inputs.abs() < 1e-12] = 0  # these are zeros but for the inverse's rounding
    gain = inputs.abs().sum(dim=1, keepdim=True)  # it moves to the taps, so that no input grows
    return Transforms(inputs=inputs / gain, taps=powers(_TAPS) * gain, outputs=powers(block_frames).T)


def _applies(block_frames: int, site: Site) -> bool:
    filter = site.filter
    if filter.taps != _TAPS or filter.stride.time != 1 or filter.inputs < _MIN_CHANNELS:
        return False
    # Products can outgrow the result, so float16 needs an input that a norm has bounded.
    if site.graph.dtype == torch.float16 and site.x.pending.norm == "none":
        return False
    output_frames = len(site.padded_rows) - _TAPS + 1
    return output_frames % block_frames == 0


def _lower(block_frames: int, site: Site) -> OutputAndState:
    transform = transforms(block_frames)
    weight = site.filter.weight
    # (points, taps) and (outputs, inputs, taps, rows, columns) give (points, outputs, inputs, rows, columns).
    point_weights = torch.einsum("pt,oitrc->poirc", transform.taps.to(weight.device), weight)
    block_rows = site.padded_rows.unfold(0, block_frames + 2, block_frames).transpose(1, 2)  # (blocks, m + 2, sources)
    reads = transform.inputs @ block_rows
    blocks, points, _ = reads.shape
    mix = torch.block_diag(*[transform.outputs] * blocks)  # (output frames, blocks * points)

    if site.graph.planar:  # as on a CPU, where one grouped convolution is the faster
        return emit_products(site, [Product(reads, point_weights.flatten(0, 1), groups=points)], mix)

    # With channels last each point is a convolution of its own, so the Epilogue gets its parts point by point.
    products = [Product(reads[:, point, None], point_weights[point]) for point in range(points)]
    mix_by_point = mix.unflatten(1, (blocks, points)).transpose(1, 2).flatten(1)  # (output frames, points * blocks)
    return emit_products(site, products, mix_by_point)


FOUR_FRAMES = FilterRewrite("winograd-4", partial(_applies, 4), partial(_lower, 4))
TWO_FRAMES = FilterRewrite("winograd-2", partial(_applies, 2), partial(_lower, 2))
