"""A clip's first frame has only itself, or zeros, for history: its 3D convolution is a 2D one."""

from dataclasses import replace

from halovae.exporters.filters import Filter

NAME = "first-frame"


def fold(kernel: Filter) -> Filter:
    weight = kernel.weight[:, :, -1:] if kernel.zero_history else kernel.weight.sum(2, keepdim=True)
    return replace(kernel, weight=weight)
