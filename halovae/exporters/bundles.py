"""Writes a model as a bundle: each of its parts, and then the manifest."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from halovae._util.progress import progress
from halovae._util.version import __version__
from halovae.bundle.folder import MANIFEST
from halovae.bundle.manifest import FORMAT, Manifest, Origin, Part
from halovae.bundle.records import write_record
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.options import ExportOptions
from halovae.exporters.parts import export_part
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import families


def write_bundle(
    model: Autoencoder, store: WeightStore, options: ExportOptions, *, origin: Origin, stated_config: Mapping[str, Any]
) -> None:
    """Writes a bundle into the store's folder. The manifest keeps the checkpoint's `stated_config` for pipelines."""
    folder = store.root
    if folder is None:
        raise ValueError("a bundle needs a store that has a folder to write into")
    parts = {}
    with progress("export", len(options.parts), "parts") as advance:
        for part in options.parts:
            parts[part] = export_part(model, part, store, options)
            advance(1)

    # Weights are written while tracing, so some belong to operators that no program kept.
    used = _files_of(parts.values())
    for name in store.files.keys() - used:
        (folder / name).unlink()

    released: dict[str, int] = {}
    for family in families().values():
        released.update(family.released)
    manifest = Manifest(
        format=FORMAT,
        version=__version__,
        family=model.family,
        config={**stated_config, **msgspec.to_builtins(model.config)},
        traits=model.traits,
        checkpoint=origin,
        dtype=options.dtype,
        axis=options.axis,
        rewrites=options.rewrites,
        parts=parts,
        released=released,
        files={name: store.files[name] for name in sorted(used)},
        layout=options.layout,
    )
    write_record(folder / MANIFEST, manifest)


def _files_of(parts: Iterable[Part]) -> set[str]:
    files = set()
    for part in parts:
        for stage in part.stages.values():
            files.add(stage.graph)
            files.update(stage.weights)
    return files
