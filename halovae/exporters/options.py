"""The choices of one export, once they have been checked."""

from dataclasses import dataclass

from halovae.bundle.dtypes import is_half
from halovae.bundle.manifest import Axis, Layout
from halovae.bundle.traits import PartName


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    dtype: str
    layout: Layout
    parts: tuple[PartName, ...]
    rewrites: tuple[str, ...]
    axis: Axis = "height"  # the one that bands divide
    uncut: bool = False  # each program is one stage, so a frame cannot be divided into bands


def layout_for(dtype: str) -> Layout:
    """Returns channels last for the 16-bit types, as a GPU's convolutions want it. The wider types are for CPUs."""
    return "channels-last" if is_half(dtype) else "planar"
