"""Finds the files of a bundle that nothing uses any more. Exports and builds leave them, for running processes."""

from pathlib import Path

from halovae.bundle.engine_records import builds_by_path
from halovae.bundle.folder import ENGINES, STAGES, Bundle


def partial_manifests(folder: Path) -> list[Path]:
    """Returns the manifests that exports were writing when they were killed."""
    return sorted(folder.glob(".manifest.*.partial.json"))


def unused_stage_files(bundle: Bundle) -> list[Path]:
    """Returns the graphs and weights that the manifest does not list."""
    folder = bundle.path / STAGES
    present = {*folder.glob("[!.]*.onnx"), *folder.glob("weights/[!.]*.bin")}
    return sorted(present - {bundle.path / name for name in bundle.manifest.files})


def unused_engine_files(bundle: Bundle) -> list[Path]:
    """Returns the records that have no engine for any of the manifest's stages, and then the engines for none."""
    records = []
    engines = set((bundle.path / ENGINES).glob("*/[!.]*.engine"))
    for path, build in builds_by_path(bundle).items():
        used = {bundle.path / engine.path for engine in build.engines_for(bundle.manifest)}
        engines -= used
        if not used:
            records.append(path)
    return [*records, *sorted(engines)]
