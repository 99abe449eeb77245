"""The reference of a validation: the checkpoint in eager PyTorch, on the whole clip, in float32.

Where it can be, that is the source's own code. halovae's model shares with the bundle whatever the export assumed.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import psutil
import torch
from torch import Tensor

from halovae._util.devices import available_bytes, full_precision
from halovae.bundle.folder import Bundle
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import PartName
from halovae.errors import CheckpointError, InputError, reporting_memory
from halovae.exporters.sources import has_code_of_its_own, model_of, module_of
from halovae.models import Autoencoder
from halovae.models.checkpoints.checkpoint import Checkpoint
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.source_module import SourceModule

log = logging.getLogger("halovae")

ReferenceKind: TypeAlias = Literal["source", "halovae"]


class Exported(NamedTuple):
    """What a bundle or a standalone folder says that it was made of."""

    quoted: str  # its path, for messages
    family: str
    origin: Origin
    parts: tuple[PartName, ...]

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        manifest = bundle.manifest
        return cls(bundle.quoted, manifest.family, manifest.checkpoint, tuple(manifest.parts))


@dataclass(frozen=True)
class Reference:
    checkpoint_name: str
    model: Autoencoder  # halovae's own. A diagnosis needs its layers, even where `source` is the reference.
    source: SourceModule | None
    assumed: Mapping[str, Any]  # the settings that the reference cannot check, since it has assumed them too

    @property
    def kind(self) -> ReferenceKind:
        return "halovae" if self.source is None else "source"

    @property
    def class_name(self) -> str:
        return type(self.model).__name__ if self.source is None else self.source.name

    def run(self, part: PartName, x: Tensor, device: torch.device) -> Tensor:
        if self.model.traits.time_stride is None and x.shape[2] > 1:  # stills, which need less memory one by one
            return torch.cat([self.run(part, still, device) for still in x.split(1, dim=2)], dim=2)
        with within_memory(device), full_precision():
            if self.source is not None:
                return self.source.run(part, x.to(device, torch.float32)).cpu()
            try:
                return self.model.to(device).run(part, x.to(device), **self.model.traits.sample_numbers(part)).cpu()
            finally:
                self.model.cpu()  # the bundle needs the device next


def load_reference(exported: Exported, source: Source | None, kind: ReferenceKind | None) -> Reference:
    """Reads and checks the checkpoint. By default the reference is the source's own code, if any can be run."""
    origin = exported.origin
    if source is None:
        if origin.hub_id is None:
            raise InputError(f"{exported.quoted} was exported from a local checkpoint; name it with --checkpoint")
        source = f"{origin.hub_id}@{origin.revision}"
    if isinstance(source, Autoencoder):
        checkpoint, model = Checkpoint(type(source).__name__, {}), source
    else:
        checkpoint = read_checkpoint(source)
        model = model_of(source, checkpoint, exported.family, origin.overrides)
    _check_weights(exported, model)

    source_module = None
    if kind != "halovae" and has_code_of_its_own(source, checkpoint):
        try:
            source_module = _open_source(exported, source, checkpoint, model)
        except CheckpointError as error:
            if kind == "source":
                raise
            log.warning("the reference is halovae's own model, because %s", error)
    elif kind == "source":
        raise InputError(
            f"--reference source needs a live module or a diffusers folder, and {checkpoint.name} is neither; "
            "name one, or leave the flag out"
        )
    assumed = model.assumed if source_module is None else {}
    return Reference(checkpoint.name, model.float_copy(), source_module, assumed)


def _check_weights(exported: Exported, model: Autoencoder) -> None:
    fingerprint, recorded = model.fingerprint(), exported.origin.sha256
    if fingerprint != recorded:
        raise CheckpointError(
            f"this is not the checkpoint that {exported.quoted} was exported from: "
            f"its weights hash to {fingerprint[:12]}, not {recorded[:12]}"
        )


def _open_source(exported: Exported, source: Source, checkpoint: Checkpoint, model: Autoencoder) -> SourceModule:
    """Raises CheckpointError if the source's code cannot run the exported parts."""
    source_module = SourceModule(module_of(source, checkpoint, exported.origin.overrides), model.traits)
    for part in exported.parts:
        source_module.run_small(part)
    return source_module


@contextmanager
def within_memory(device: torch.device) -> Iterator[None]:
    """Ends a whole-clip run that needs too much memory with an error, before the system kills the process."""
    message = f"a comparison holds the whole clip, and this one does not fit on {device}; lower --size or --frames"
    with reporting_memory(message), ExitStack() as undo:
        if device.type == "cpu" and sys.platform == "linux":  # it grants more than is free, and kills whoever uses that
            process = psutil.Process()
            soft, hard = process.rlimit(psutil.RLIMIT_DATA)
            undo.callback(process.rlimit, psutil.RLIMIT_DATA, (soft, hard))
            limit = process.memory_info().data + available_bytes(device)
            process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(limit, soft), hard))
        yield
