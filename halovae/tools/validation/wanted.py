"""What the caller has asked of a validation, and the steps that begin and end one, whatever is validated."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from halovae._util.devices import describe_host
from halovae.bundle.manifest import Axis
from halovae.errors import optional_dependencies
from halovae.models.checkpoints.readers import Source
from halovae.models.checkpoints.settings import describe_settings
from halovae.runtime.vae import Info
from halovae.tools.validation.inputs import pixels_to_check
from halovae.tools.validation.reference import Exported, Reference, ReferenceKind, load_reference, within_memory
from halovae.tools.validation.report import Comparison, Report


class RunSetup(NamedTuple):
    """What has run, and where."""

    path: Path
    id: str
    backend: str
    device: torch.device
    ranks: int = 1
    strategy: str = "exact"
    axis: Axis = "height"  # that the errors by line run along


@dataclass(frozen=True)
class Wanted:
    checkpoint: Source | None
    reference: ReferenceKind | None
    clip: Path | None
    size: tuple[int, int] | None
    frames: int | None
    page_folder: Path | None

    def prepare(self, exported: Exported, info: Info) -> tuple[Reference, Tensor]:
        """Returns the reference and the encoder's input, once it is known that the page may be written."""
        if self.page_folder is not None:
            _page().check_destination(self.page_folder)
        eager = load_reference(exported, self.checkpoint, self.reference)
        with within_memory(torch.device("cpu")):
            return eager, pixels_to_check(info, self.clip, self.size, self.frames)

    def report(self, info: Info, eager: Reference, run: RunSetup, comparisons: list[Comparison]) -> Report:
        """Returns the report, and writes any page of it."""
        setup = {
            "vae": info.title,
            "bundle": _as_text(run.path),
            "bundle_id": run.id,
            "checkpoint": _as_text(eager.checkpoint_name),
            "checkpoint_sha256": info.checkpoint,
            "reference": eager.kind,
            "reference_class": eager.class_name,
            "unchecked": describe_settings(eager.assumed),
            "input": "generated pictures" if self.clip is None else _as_text(self.clip.absolute()),
            "date": datetime.now(UTC).isoformat(timespec="seconds"),
            "dtype": comparisons[-1].dtype,  # the decoder's, if there is one
            "backend": run.backend,
            "device": str(run.device),
            "ranks": run.ranks,
            "tiles": max(comparison.tiles for comparison in comparisons),
            "strategy": run.strategy,
            **describe_host(run.device),
        }
        report = Report(setup, comparisons)
        if self.page_folder is not None:
            _page().write_page(self.page_folder, info.traits, run.axis, report)
        return report


def _page() -> ModuleType:
    with optional_dependencies():  # only the page needs Pillow
        from halovae.tools.validation import page
    return page


def _as_text(path: str | Path) -> str:
    """Returns a path without those of its bytes that are no text, and that JSON would refuse."""
    return os.fsencode(path).decode(errors="replace")
