"""`halovae.export`, which checks its arguments, loads the checkpoint and has the bundle written."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast, get_args

import torch

from halovae._util.files import atomic_folder
from halovae.bundle.dtypes import EXPORT_DTYPES, dtype_name
from halovae.bundle.folder import ENGINES, MANIFEST, STAGES
from halovae.bundle.manifest import Axis, Origin
from halovae.bundle.traits import PARTS, PartName
from halovae.errors import InputError, OutputError, check_choice
from halovae.exporters.bundles import write_bundle
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.options import ExportOptions, layout_for
from halovae.exporters.rewrites.table import REWRITES
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.nn.autoencoder import Autoencoder
from halovae.models.registry import from_checkpoint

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
    """Exports a checkpoint, a Hugging Face id or a live module as a bundle, and returns the bundle's path.

    `rewrites` is the names to apply (by default, all), or a mapping such as {"winograd-4": False} that switches some
    off. `config` overrides the checkpoint's own, for what shapes cannot tell.
    """
    out = Path(out).expanduser()
    if dtype is not None:
        check_choice("dtype", dtype_name(dtype), EXPORT_DTYPES)
    chosen_parts = _chosen_parts(parts)
    check_choice("axis", axis, get_args(Axis))
    chosen_rewrites = _chosen_rewrites(rewrites)
    _check_destination(out)

    if isinstance(source, Autoencoder):
        model = source
        origin = Origin(model.fingerprint())
        stated_config = {}
    else:
        overrides = {} if config is None else dict(config)
        checkpoint = read_checkpoint(source)
        model = from_checkpoint(checkpoint, family, overrides)
        origin = Origin(model.fingerprint(), checkpoint.hub_id, checkpoint.revision, overrides)
        stated_config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}

    chosen_dtype = model.traits.half if dtype is None else dtype_name(dtype)
    options = ExportOptions(
        dtype=chosen_dtype,
        layout=layout_for(chosen_dtype),
        parts=chosen_parts,
        rewrites=chosen_rewrites,
        axis=cast(Axis, axis),
        uncut=whole,
    )
    listed_rewrites = ", ".join(chosen_rewrites) if chosen_rewrites else "none"
    log.info("exporting %s in %s, with rewrites: %s", model.traits.title, chosen_dtype, listed_rewrites)
    with atomic_folder(out) as folder:
        write_bundle(model, WeightStore(folder), options, origin=origin, stated_config=stated_config)
    return out


def _chosen_parts(parts: Iterable[str]) -> tuple[PartName, ...]:
    names = _checked_names("part", parts, PARTS)
    if not names:
        raise InputError(f"there is no part to export; choose from {', '.join(PARTS)}")
    return tuple(part for part in PARTS if part in names)


def _chosen_rewrites(rewrites: Iterable[str] | Mapping[str, bool] | None) -> tuple[str, ...]:
    if rewrites is None:
        return REWRITES
    names = _checked_names("rewrite", rewrites, REWRITES)
    if isinstance(rewrites, Mapping):
        return tuple(name for name in REWRITES if rewrites.get(name, True))
    return tuple(name for name in REWRITES if name in names)


def _checked_names(what: str, given: Iterable[str], allowed: tuple[str, ...]) -> list[str]:
    """Returns one name, or several, as a list."""
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        check_choice(what, name, allowed)
    return names


def _check_destination(out: Path) -> None:
    """Refuses to replace anything but an empty folder, or one that holds a bundle and nothing else."""
    if out.is_dir():
        found = {path.name for path in out.iterdir()} - {".DS_Store"}
        is_bundle = MANIFEST in found and STAGES in found
        foreign = found - {MANIFEST, STAGES, ENGINES} if is_bundle else found
        if foreign:
            raise OutputError(f"{out} holds files that are not a bundle's ({min(foreign)}); choose another folder")
    elif out.exists():
        raise OutputError(f"{out} is a file, and a bundle is a folder; choose another name")
