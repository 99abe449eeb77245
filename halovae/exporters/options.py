"""The choices of one export, once they have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass

from halovae.bundle.dtypes import is_half
from halovae.bundle.manifest import Axis, Layout
from halovae.bundle.traits import PartName
from halovae.exporters.precision import Precision


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    parts: Mapping[PartName, Precision]  # the encoder comes first
    rewrites: tuple[str, ...]
    axis: Axis = "height"  # the one that bands divide
    uncut: bool = False  # each program is one stage, so a frame cannot be divided into bands
    layout: Layout | None = None  # None leaves it to each part's type

    def layout_of(self, part: PartName) -> Layout:
        """The 16-bit types have their channels last, as a GPU's convolutions want it. The wider types are for CPUs."""
        return self.layout or ("channels-last" if is_half(self.parts[part].dtype) else "planar")
