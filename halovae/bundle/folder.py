"""A bundle on disk: its manifest, and files that are checked against their hashes before use.

Each JSON file is a "record": it holds a digest of its own content, which catches damage that leaves valid JSON.
"""

import hashlib
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from halovae._util.arguments import as_path
from halovae._util.files import cache_folder, sha256, system_reason, write_atomically
from halovae._util.hub import HubId, as_hub_id, hub_client
from halovae.bundle.manifest import FORMAT, Manifest, Part, Stage
from halovae.bundle.parsing import parse_manifest
from halovae.bundle.traits import PartName
from halovae.errors import BundleError, brief

MANIFEST = "manifest.json"
STAGES = "stages"  # their weights are in here too: ONNX finds external data only below the graph's own folder
ENGINES = "engines"
Record = TypeVar("Record")


class Bundle:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` may also be an id on the hub, as text."""
        self.path = as_path("bundle", path).absolute()
        self.quoted = shlex.quote(os.fsdecode(path))  # for commands that messages suggest
        self.export_again = f"export it again with `halovae export SOURCE -o {self.quoted}`"
        try:
            hub_id = as_hub_id(path)
            if hub_id is not None:
                self.path = _download(hub_id)
            has_manifest = (self.path / MANIFEST).is_file()
        except OSError as error:
            raise BundleError(f"cannot read {path}: {system_reason(error)}") from error
        if not has_manifest and hub_id is not None:
            raise BundleError(f"{path} has no {MANIFEST}; make a bundle with `halovae export {self.quoted} -o BUNDLE`")
        if not has_manifest:
            problem = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise BundleError(f"{path} {problem}; make a bundle with `halovae export SOURCE -o {self.quoted}`")
        self.manifest, self.id = read_record(self.path / MANIFEST, _manifest_and_id, self.export_again)
        self._verified: set[str] = set()
        self._file_sizes: dict[str, int] = {}
        for part in self.manifest.parts.values():
            for stage in part.stages.values():
                for name in (stage.graph, *stage.weights):
                    self._locate(name, self.export_again)

    def part(self, name: PartName) -> Part:
        if name not in self.manifest.parts:
            raise BundleError(
                f"{self.quoted} was exported without its {name}; "
                f"run `halovae export SOURCE -o {self.quoted} --parts encoder,decoder`"
            )
        return self.manifest.parts[name]

    def graph(self, stage: Stage) -> Path:
        """Returns the stage's ONNX file, once it and its weights are known to be intact."""
        self.verify_weights(stage)
        return self.graph_alone(stage)

    def verify_weights(self, stage: Stage) -> None:
        for name in stage.weights:
            self.verified(name, self.manifest.files.get(name), self.export_again)

    def graph_alone(self, stage: Stage) -> Path:
        """Returns the stage's ONNX file, for a reader that leaves its weights alone."""
        return self.verified(stage.graph, self.manifest.files.get(stage.graph), self.export_again)

    def file_size(self, name: str) -> int:
        if name not in self._file_sizes:
            path = self._locate(name, self.export_again)
            try:
                self._file_sizes[name] = path.stat().st_size
            except OSError as error:
                raise BundleError(f"cannot read {path}: {system_reason(error)}; {self.export_again}") from error
        return self._file_sizes[name]

    def verified(self, name: str, expected: str | None, remedy: str) -> Path:
        """Returns the path of one of the bundle's files, once it is known to have the `expected` SHA-256."""
        path = self._locate(name, remedy)
        if name not in self._verified:
            try:
                intact = sha256(path) == expected
            except OSError as error:
                raise BundleError(f"cannot read {path}: {system_reason(error)}; {remedy}") from error
            if not intact:
                raise BundleError(f"{path} is truncated or altered; {remedy}")
            self._verified.add(name)
        return path

    def _locate(self, name: str, remedy: str) -> Path:
        relative = PurePosixPath(name)
        could_leave_on_windows = "\\" in name or ":" in name
        if relative.is_absolute() or ".." in relative.parts or could_leave_on_windows:
            raise BundleError(f"{self.quoted} names a file outside the bundle ({name!r}); {remedy}")
        return self.path / name


def _manifest_and_id(content: dict[str, Any]) -> tuple[Manifest, str]:
    """Returns the manifest and its digest as it was stored, so that no migration renames a bundle's caches."""
    stored = digest(content)
    return parse_manifest(content), stored


def _download(hub_id: HubId) -> Path:
    """Brings the local copy of a bundle on the hub up to date, and returns its folder. Offline, the copy stays as is.

    The copy is not in the hub's own cache. That holds links, and ONNX refuses weights that lie behind a link.
    """
    root = cache_folder() / "bundles" / hub_id.repository / quote(hub_id.revision or "main", safe="")
    wanted = [str(PurePosixPath(hub_id.path, pattern)) for pattern in (MANIFEST, f"{STAGES}/*", f"{ENGINES}/*")]
    with hub_client() as hub:
        try:
            hub.snapshot_download(hub_id.repository, revision=hub_id.revision, local_dir=root, allow_patterns=wanted)
        except Exception as error:  # the hub's client raises its HTTP library's types too
            raise BundleError(
                f"{hub_id.repository} is no local path, and the hub does not give it: {brief(error)}"
            ) from error
    return root / hub_id.path


def digest(content: Any) -> str:
    """Returns a SHA-256 of JSON content, whatever its spacing and key order."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def is_intact(content: Any) -> bool:
    """Returns whether JSON content is a record that matches its own digest."""
    if not isinstance(content, dict):
        return False
    return content.get("digest") == digest({key: value for key, value in content.items() if key != "digest"})


def write_record(path: Path, record: msgspec.Struct) -> None:
    content = json.loads(msgspec.json.encode(record))
    write_atomically(path, json.dumps({**content, "digest": digest(content)}, indent=1).encode())


def read_record(path: Path, parse: Callable[[dict[str, Any]], Record], remedy: str) -> Record:
    """Reads what `write_record` wrote. `parse` raises ValueError for content that it cannot use."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        if isinstance(content.get("format"), int) and content["format"] > FORMAT:
            raise BundleError(
                f"{path} has format {content['format']}, and this halovae reads up to {FORMAT}; "
                f"upgrade halovae, or {remedy}"
            )
        if not is_intact(content):
            raise ValueError("its content does not match its digest")
        del content["digest"]
        return parse(content)
    except OSError as error:
        raise BundleError(f"cannot read {path}: {system_reason(error)}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise BundleError(f"{path} is damaged ({error}); {remedy}") from error
