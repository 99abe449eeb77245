"""Reads what a standalone folder's graphs say of themselves, and checks that the folder is whole and of one export."""

import filecmp
import logging
import shlex
from pathlib import Path

import msgspec
import onnx
from google.protobuf.message import DecodeError
from msgspec import Struct

from halovae._util.files import sha256, system_reason
from halovae.bundle.dtypes import EXPORT_DTYPES
from halovae.bundle.manifest import Origin
from halovae.bundle.traits import PARTS, PartName, Traits
from halovae.errors import BundleError, brief
from halovae.exporters.standalone.triton_server import served_copies
from halovae.runtime.vae import Info
from halovae.tools.validation.reference import Exported

log = logging.getLogger("halovae")

_RECORD = ".halovae.sha256"
_GRAPH_SUFFIXES = (".onnx", ".onnx.data")


class _Metadata(Struct, frozen=True):
    """The keys of docs/standalone.md that are read here. The graphs of release 0.1.0 lack those that have a default."""

    family: str
    dtype: str
    part: PartName
    program: str
    programs: str
    traits: str
    checkpoint: str
    export: str
    min_side: int = 1
    origin: str | None = None


class StandaloneFolder:
    """The constructor raises BundleError for a folder that is damaged, incomplete or mixed."""

    def __init__(self, path: Path) -> None:
        self.path, self.quoted = path.absolute(), shlex.quote(str(path))
        self.export_again = "export it again with `halovae export SOURCE -o FOLDER --standalone`, into a new folder"
        try:
            self._check_against_record()
            by_file = {file: self._read(file) for part in PARTS for file in sorted(self.path.glob(f"{part}_*.onnx"))}
            self._check_is_one_export(by_file)
            self._check_served_copies(by_file)
        except OSError as error:
            raise BundleError(f"cannot read {error.filename or path}: {system_reason(error)}") from error

        first = next(iter(by_file.values()))
        self.id = first.export
        self.dtypes = {each.part: each.dtype for each in by_file.values()}
        self.graphs = {part: [file for file, each in by_file.items() if each.part == part] for part in self.dtypes}
        try:
            traits = msgspec.json.decode(first.traits, type=Traits)
            origin = (
                Origin(first.checkpoint) if first.origin is None else msgspec.json.decode(first.origin, type=Origin)
            )
        except msgspec.DecodeError as error:
            raise BundleError(f"the metadata in {self.quoted} is damaged ({error}); {self.export_again}") from error
        self.exported = Exported(self.quoted, first.family, origin, tuple(self.dtypes))
        self.info = Info(
            family=first.family,
            title=traits.title,
            parts=self.exported.parts,
            latent_channels=traits.latent_channels,
            stride=traits.stride,
            time_stride=traits.time_stride,
            min_side=max(traits.stride, *(each.min_side for each in by_file.values())),
            config={},
            traits=traits,
            checkpoint=origin.sha256,
        )

    def _check_against_record(self) -> None:
        """A changed graph is an error. The other files are the user's to adapt, and no result depends on them."""
        record = self.path / _RECORD
        if not record.exists():
            log.warning("%s has no %s, so its graphs are checked only by their results", self.quoted, _RECORD)
            return
        lines = record.read_text(encoding="utf-8", errors="replace").splitlines()
        present = {file.relative_to(self.path).as_posix(): file for file in self.path.rglob("*") if file.is_file()}
        for name in sorted({line.partition("  ")[2] for line in lines}):
            if name in present and f"{sha256(present[name])}  {name}" in lines:
                continue
            problem = "truncated or altered" if name in present else "missing"
            if name.endswith(_GRAPH_SUFFIXES) and "/" not in name:
                raise BundleError(
                    f"{self.path / name} is {problem}; {self.export_again}. "
                    f"To check graphs that you have changed yourself, delete {record}"
                )
            log.warning("%s is %s; validation does not run it", self.path / name, problem)

    def _read(self, file: Path) -> _Metadata:
        try:
            model = onnx.load(file, load_external_data=False)
            metadata = msgspec.convert({each.key: each.value for each in model.metadata_props}, _Metadata, strict=False)
            if metadata.dtype not in EXPORT_DTYPES:
                raise ValueError(f"its dtype is {metadata.dtype!r}")
        except (DecodeError, ValueError, msgspec.ValidationError) as error:
            reason = f"is damaged, or is no graph of halovae's ({brief(error)})"
            raise BundleError(f"{file} {reason}; {self.export_again}") from error
        return metadata

    def _check_is_one_export(self, by_file: dict[Path, _Metadata]) -> None:
        first_file, first = next(iter(by_file.items()))
        for file, each in by_file.items():
            if each.export != first.export:
                raise BundleError(f"{first_file} and {file} are of different exports; {self.export_again}")
            if file.stem != f"{each.part}_{each.program}":
                raise BundleError(f"{file} holds the {each.part}'s program {each.program!r}; {self.export_again}")
            for program in each.programs.split(","):
                if self.path / f"{each.part}_{program}.onnx" not in by_file:
                    raise BundleError(f"{self.path}/{each.part}_{program}.onnx is missing; {self.export_again}")

    def _check_served_copies(self, by_file: dict[Path, _Metadata]) -> None:
        """Triton Inference Server must get the very graphs that are checked. Its models may have been moved away."""
        for file, each in by_file.items():
            if each.program != each.programs.partition(",")[0] or not (self.path / each.part).is_dir():
                continue
            for source, copy in served_copies(file, each.part).items():
                if not (copy.is_file() and filecmp.cmp(source, copy, shallow=False)):
                    raise BundleError(f"{copy} is missing, or differs from {source}; copy that file over it")
