"""Finds the files of a bundle that nothing uses any more, and tells halovae's own files from any others.

Exports and builds leave their predecessors' files, for running processes. A name proves nothing, so a file counts as
halovae's only if it holds what its name says: graphs, weights and engines are named by their hashes.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from halovae._util.files import RANDOM_PART, sha256
from halovae.bundle.engine_records import ENGINE_NAME, builds_by_path
from halovae.bundle.folder import ENGINES, MANIFEST, STAGES, Bundle, is_intact

_STAGE_NAME = re.compile(r"(?P<hash>[0-9a-f]{20})\.(onnx|bin)")


def partial_manifests(folder: Path) -> list[Path]:
    """Returns the manifests that exports were writing when they were killed."""
    return sorted(folder.glob(f".manifest.{RANDOM_PART}.partial.json"))


def unlisted_stage_files(bundle: Bundle) -> set[Path]:
    """Returns the files that are named like graphs and weights, and that the manifest does not list. None is read."""
    return _stage_files(bundle.path) - {bundle.path / name for name in bundle.manifest.files}


def unused_stage_files(bundle: Bundle) -> list[Path]:
    """Returns those of the unlisted files that halovae wrote."""
    return _named_by_content(unlisted_stage_files(bundle), _STAGE_NAME)


def unused_engine_files(bundle: Bundle) -> list[Path]:
    """Returns the records that have no engine for any of the manifest's stages, and then the engines for none."""
    records = []
    engines = set((bundle.path / ENGINES).glob("*/*.engine"))
    for path, build in builds_by_path(bundle).items():
        used = {bundle.path / engine.path for engine in build.engines_for(bundle.manifest)}
        engines -= used
        if not used:
            records.append(path)
    return [*records, *_named_by_content(engines, ENGINE_NAME)]


def has_own_manifest(folder: Path) -> bool:
    """Returns whether halovae wrote the folder's manifest. One that is damaged is known by the graphs beside it."""
    with suppress(ValueError):
        content = json.loads((folder / MANIFEST).read_bytes())
        if not isinstance(content, dict) or "digest" not in content:
            return False
        if is_intact(content):
            return True
    return bool(_named_by_content((folder / STAGES).glob("*.onnx"), _STAGE_NAME))


def has_only_own_stages(folder: Path) -> bool:
    """Returns whether `stages` holds nothing but what a first export leaves if it is killed."""
    files = {path for path in (folder / STAGES).rglob("[!.]*") if path.is_file()}
    return (folder / STAGES).is_dir() and all(_STAGE_NAME.fullmatch(path.name) for path in files)


def remove_bundle(folder: Path) -> None:
    """Deletes a bundle's own files, and then those of its folders that are empty."""
    records = [path for path in (folder / ENGINES).glob("*/*.json") if _is_a_record(path)]
    engines = _named_by_content((folder / ENGINES).glob("*/*.engine"), ENGINE_NAME)
    stage_files = _named_by_content(_stage_files(folder), _STAGE_NAME)
    for path in [folder / MANIFEST, *records, *engines, *stage_files, *folder.rglob(".lock")]:
        path.unlink()
    for inner in [*sorted(folder.rglob("*/"), reverse=True), folder]:
        with suppress(OSError):
            inner.rmdir()


def _is_a_record(path: Path) -> bool:
    with suppress(ValueError):
        return is_intact(json.loads(path.read_bytes()))
    return False


def _stage_files(folder: Path) -> set[Path]:
    paths = [*(folder / STAGES).glob("*.onnx"), *(folder / STAGES).glob("weights/*.bin")]
    return {path for path in paths if _STAGE_NAME.fullmatch(path.name) and path.is_file()}


def _named_by_content(paths: Iterable[Path], pattern: re.Pattern[str]) -> list[Path]:
    matches = {path: pattern.fullmatch(path.name) for path in paths if path.is_file()}
    return sorted(path for path, match in matches.items() if match and sha256(path).startswith(match["hash"]))
