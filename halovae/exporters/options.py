"""The choices of one export, once they have been checked."""

from collections.abc import Mapping
from dataclasses import dataclass

from halovae.bundle.manifest import Axis, Layout, layout_for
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
        return self.layout or layout_for(self.parts[part].dtype)
