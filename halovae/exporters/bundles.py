"""Writes a model as a bundle: each of its parts, and then the manifest."""

import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from halovae._util.files import visible_names, writing
from halovae._util.locks import exclusive
from halovae._util.progress import progress
from halovae._util.version import __version__
from halovae.bundle.folder import ENGINES, MANIFEST, STAGES
from halovae.bundle.leftovers import has_only_own_stages, has_own_manifest, partial_manifests
from halovae.bundle.manifest import FORMAT, Manifest, Origin, Part
from halovae.bundle.records import write_record
from halovae.errors import OutputError
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.options import ExportOptions
from halovae.exporters.parts import export_part
from halovae.models.known_families import built_in_families
from halovae.models.nn.autoencoder import Autoencoder


def check_destination(folder: Path) -> None:
    """Refuses any folder but an empty one, or one that holds a bundle and nothing else."""
    found = visible_names(folder)
    # A first export that was killed leaves no manifest.
    with writing(folder):
        is_bundle = has_own_manifest(folder) if MANIFEST in found else has_only_own_stages(folder)
    foreign = found - {MANIFEST, STAGES, ENGINES} if is_bundle else found
    if foreign:
        raise OutputError(f"{folder} holds files that are not a bundle's ({min(foreign)}); choose another folder")


def write_bundle(
    model: Autoencoder, store: WeightStore, options: ExportOptions, *, origin: Origin, stated_config: Mapping[str, Any]
) -> None:
    """Writes a bundle into the store's folder. The manifest keeps the checkpoint's `stated_config` for pipelines.

    Files are named by their content, so those of a bundle that is already there stay as they are. Only the manifest is
    replaced, in one step and last of all.
    """
    folder = store.root
    if folder is None:
        raise ValueError("a bundle needs a store that has a folder to write into")
    is_new = not folder.exists()
    with writing(folder), exclusive(folder / STAGES):
        for path in partial_manifests(folder):
            path.unlink()
        wanted: Iterable[str] = ()  # until there is a manifest
        try:
            manifest = _write_parts(model, store, options, origin, stated_config)
            wanted = manifest.files  # from here on the manifest may be in place, even after Ctrl-C
            write_record(folder / MANIFEST, manifest)
        except OutputError:
            wanted = ()
            raise
        finally:
            # Weights are written while tracing, so even a whole export has some that no program kept.
            store.discard(store.files.keys() - wanted)
            if is_new and not (folder / MANIFEST).exists():
                shutil.rmtree(folder / STAGES, ignore_errors=True)
                with suppress(OSError):  # the user has put something there meanwhile
                    folder.rmdir()


def _write_parts(
    model: Autoencoder, store: WeightStore, options: ExportOptions, origin: Origin, stated_config: Mapping[str, Any]
) -> Manifest:
    parts = {}
    with progress("export", len(options.parts), "parts") as advance:
        for part in options.parts:
            parts[part] = export_part(model, part, store, options)
            advance(1)

    last_part = list(parts)[-1]
    released: dict[str, int] = {}
    for family in [*built_in_families(), type(model)]:  # other installed families must not change the bundle
        released.update(family.released)
    return Manifest(
        format=FORMAT,
        version=__version__,
        family=model.family,
        config={**stated_config, **msgspec.to_builtins(model.config)},
        traits=model.traits,
        checkpoint=origin,
        dtype=parts[last_part].dtype,
        axis=options.axis,
        rewrites=options.rewrites,
        parts=parts,
        released=released,
        files={name: store.files[name] for name in sorted(_files_of(parts.values()))},
        layout=options.layout_of(last_part),
    )


def _files_of(parts: Iterable[Part]) -> set[str]:
    files = set()
    for part in parts:
        for stage in part.stages.values():
            files.add(stage.graph)
            files.update(stage.weights)
    return files
