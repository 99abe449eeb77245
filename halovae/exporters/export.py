"""`halovae.export`: from a checkpoint to a bundle."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
import torch

from halovae._util.files import atomic_folder
from halovae._util.progress import progress
from halovae._util.version import __version__
from halovae.bundle.dtypes import EXPORT_DTYPES, is_half
from halovae.bundle.folder import ENGINES, MANIFEST, STAGES
from halovae.bundle.manifest import FORMAT, Axis, Layout, Manifest, Origin
from halovae.bundle.records import write_record
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError, OutputError
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.lowerings.table import REWRITES
from halovae.exporters.programs import export_part
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import families, from_checkpoint

log = logging.getLogger("halovae")


def export(
    source: Source,
    out: str | os.PathLike[str],
    *,
    family: str | None = None,
    dtype: str | torch.dtype | None = None,
    parts: Iterable[str] = PARTS,
    whole: bool = False,
    axis: str = "height",
    rewrites: Iterable[str] | Mapping[str, bool] | None = None,
    config: Mapping[str, Any] | None = None,
) -> Path:
    """Export a checkpoint, a Hugging Face id or a live module as a bundle, and return the bundle's path.

    `rewrites` is the names to apply (by default, all), or a mapping such as {"winograd-4": False} that switches some
    off. `config` overrides the checkpoint's own, for what shapes cannot tell.
    """
    out = Path(out).expanduser()
    parts = [parts] if isinstance(parts, str) else list(parts)
    name = None if dtype is None else str(dtype).removeprefix("torch.")
    _check("dtype", [] if name is None else [name], EXPORT_DTYPES)
    _check("part", parts or [""], PARTS)
    _check("axis", [axis], get_args(Axis))
    switches = _switches(rewrites)
    _check_destination(out)

    if isinstance(source, Autoencoder):
        model, stated, origin = source, {}, Origin(source.fingerprint())
    else:
        checkpoint = read_checkpoint(source)
        model = from_checkpoint(checkpoint, family, config)
        stated = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
        origin = Origin(model.fingerprint(), checkpoint.hub_id, checkpoint.revision, dict(config or {}))
    name = name or model.traits.half
    chosen = [rewrite for rewrite in REWRITES if switches.get(rewrite, True)]
    log.info("exporting %s in %s, with rewrites: %s", model.traits.title, name, ", ".join(chosen) or "none")
    with atomic_folder(out) as folder:
        wanted = [part for part in PARTS if part in parts]
        layout = layout_for(name)
        banded_axis: Axis = "width" if axis == "width" else "height"
        write_bundle(model, WeightStore(folder), name, layout, wanted, chosen, banded_axis, whole, origin, stated)
    return out


def layout_for(dtype: str) -> Layout:
    """The 16-bit types are for GPUs, whose convolutions want channels last. The wider ones are for CPUs."""
    return "channels-last" if is_half(dtype) else "planar"


def write_bundle(
    model: Autoencoder,
    store: WeightStore,
    dtype: str,
    layout: Layout,
    parts: list[PartName],
    rewrites: list[str],
    axis: Axis,
    whole: bool,
    origin: Origin,
    stated: Mapping[str, Any],
) -> None:
    folder = store.root
    assert folder is not None
    exported = {}
    with progress("export", len(parts), "parts") as advance:
        for part in parts:
            exported[part] = export_part(
                model, part, store, getattr(torch, dtype), layout, frozenset(rewrites), axis, whole
            )
            advance(1)
    used = {name for part in exported.values() for s in part.stages.values() for name in (s.graph, *s.weights)}
    for name in store.files.keys() - used:
        (folder / name).unlink()
    manifest = Manifest(
        FORMAT,
        __version__,
        model.family,
        {**stated, **msgspec.to_builtins(model.config)},
        model.traits,
        origin,
        dtype,
        axis,
        tuple(rewrites),
        exported,
        released={title: count for kind in families().values() for title, count in kind.released.items()},
        files={name: store.files[name] for name in sorted(used)},
        layout=layout,
    )
    write_record(folder / MANIFEST, manifest)


def _switches(rewrites: Iterable[str] | Mapping[str, bool] | None) -> Mapping[str, bool]:
    if rewrites is None:
        return {}
    names = [rewrites] if isinstance(rewrites, str) else list(rewrites)
    _check("rewrite", names, REWRITES)
    return rewrites if isinstance(rewrites, Mapping) else {name: name in names for name in REWRITES}


def _check(what: str, given: Iterable[str], allowed: tuple[str, ...]) -> None:
    for value in given:
        if value not in allowed:
            raise InputError(f"unknown {what} {value!r}; choose from {', '.join(allowed)}")


def _check_destination(out: Path) -> None:
    """Only an empty folder, or one that holds a bundle and nothing else, may be replaced."""
    if out.is_dir():
        found = {path.name for path in out.iterdir()} - {".DS_Store"}
        foreign = found - {MANIFEST, STAGES, ENGINES} if {MANIFEST, STAGES} <= found else found
        if foreign:
            raise OutputError(f"{out} holds files that are not a bundle's ({min(foreign)}); choose another folder")
    elif out.exists():
        raise OutputError(f"{out} is a file, and a bundle is a folder; choose another name")
