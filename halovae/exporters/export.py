"""`halovae.export`, which checks its arguments, loads the checkpoint and has the bundle written."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct
from torch import nn

from halovae._util.arguments import as_path, check_type, checked
from halovae._util.files import check_replaceable, visible_names
from halovae._util.quantities import format_bytes
from halovae.bundle.dtypes import describe_dtypes, dtypes_by_part
from halovae.bundle.engine_records import read_builds
from halovae.bundle.folder import Bundle
from halovae.bundle.leftovers import unlisted_stage_files
from halovae.bundle.manifest import Axis, Origin
from halovae.bundle.traits import PARTS
from halovae.errors import BundleError, CheckpointError, InputError, check_choice, reporting_memory
from halovae.exporters.bundles import ExportOptions, check_destination, write_bundle
from halovae.exporters.ir.weights import WeightStore
from halovae.exporters.live_check import check_live_module
from halovae.exporters.precision import choose_precisions
from halovae.exporters.rewrites.table import REWRITES
from halovae.exporters.sources import model_of, module_of
from halovae.exporters.standalone.folder import README, write_standalone
from halovae.models.checkpoints.readers import Source, read_checkpoint
from halovae.models.checkpoints.settings import describe_assumed
from halovae.models.nn.autoencoder import Autoencoder

log = logging.getLogger("halovae")


class _ExportArguments(Struct, frozen=True):
    family: str | None
    parts: list[str]
    whole: bool
    axis: Axis
    rewrites: list[str] | dict[str, bool] | None
    standalone: bool

    def __post_init__(self) -> None:
        """Checks the names, so that an error lists those that there are."""
        if not self.parts:
            raise InputError(f"there is no part to export; choose from {', '.join(PARTS)}")
        for part in self.parts:
            check_choice("part", part, PARTS)
        for rewrite in self.rewrites or ():
            check_choice("rewrite", rewrite, REWRITES)

    def applies(self, rewrite: str) -> bool:
        if isinstance(self.rewrites, dict):
            return self.rewrites.get(rewrite, True)
        return self.rewrites is None or rewrite in self.rewrites


@reporting_memory()
def export(
    source: Source,
    out: str | os.PathLike[str],
    *,
    family: str | None = None,
    dtype: str | torch.dtype | None = None,
    encoder_dtype: str | torch.dtype | None = None,
    parts: Iterable[str] = PARTS,
    whole: bool = False,
    axis: str = "height",
    rewrites: Iterable[str] | Mapping[str, bool] | None = None,
    config: Mapping[str, Any] | None = None,
    standalone: bool = False,
) -> Path:
    """Exports a checkpoint, a Hugging Face id or a live module as a bundle, and returns the bundle's path.

    `dtype` is the type of both parts, unless `encoder_dtype` gives the encoder its own. A part with neither gets the
    fastest type that is exact enough on some sample pictures.

    `rewrites` is the names to apply (by default, all), or a mapping such as {"winograd-4": False} that switches some
    off. `config` overrides the checkpoint's own, for what shapes cannot tell. With `standalone`, it writes plain ONNX
    files for another runtime, and not a bundle.

    A 2D autoencoder that has no family is converted as it is, from a live module or a diffusers folder.
    `family="converted"` does that for any.
    """
    out = as_path("out", out)
    check_type("config", config, Mapping | None, "a dictionary")
    given = checked(
        _ExportArguments,
        family=family,
        parts=_as_list(parts),
        whole=whole,
        axis=axis,
        rewrites=dict(rewrites) if isinstance(rewrites, Mapping) else _as_list(rewrites),
        standalone=standalone,
    )
    named_dtypes = dtypes_by_part(dtype, encoder_dtype)
    chosen_parts = [part for part in PARTS if part in given.parts]
    if standalone:
        check_replaceable(out, visible_names(out))
    else:
        check_destination(out)

    if isinstance(source, Autoencoder):
        if config:
            raise InputError("`config` is for a checkpoint, and this model already has its own; leave it out")
        model = source
        origin = Origin(model.fingerprint())
        stated_config = {}
    else:
        overrides = {} if config is None else dict(config)
        checkpoint = read_checkpoint(source)
        model = model_of(source, checkpoint, family, overrides)
        origin = Origin(model.fingerprint(), checkpoint.hub_id, checkpoint.revision, overrides)
        stated_config = {key: value for key, value in checkpoint.config.items() if key != "_name_or_path"}
    for part in chosen_parts:
        model.require(part)
    if standalone and model.traits.segments is not None:
        raise InputError(
            f"{model.traits.title} needs a graph for each length of a segment, which standalone files do not have; "
            "export a bundle"
        )
    is_vouched_for = source is model
    if isinstance(source, nn.Module) and source is not model:
        compared = check_live_module(module_of(source, checkpoint, overrides), model, chosen_parts, origin.overrides)
        is_vouched_for = len(compared) == len(chosen_parts) and not origin.overrides
    if model.doubts and not is_vouched_for:
        raise CheckpointError(". Also, ".join(model.doubts))
    if model.assumed:
        log.info("%s", describe_assumed(model.assumed))

    options = ExportOptions(
        parts=choose_precisions(model, {part: named_dtypes[part] for part in chosen_parts}),
        rewrites=tuple(filter(given.applies, REWRITES)),
        axis=given.axis,
        uncut=given.whole or given.standalone,
    )
    dtypes = describe_dtypes({part: precision.dtype for part, precision in options.parts.items()})
    log.info("exporting %s in %s, with rewrites: %s", model.traits.title, dtypes, ", ".join(options.rewrites) or "none")

    def write_bundle_into(folder: Path) -> None:
        write_bundle(model, WeightStore(folder), options, origin=origin, stated_config=stated_config)

    if standalone:
        write_standalone(out, write_bundle_into)
        log.info("%s says how to run the graphs, and has the lines that build TensorRT engines", out / README)
    else:
        write_bundle_into(out)
        _report_leftovers(Bundle(out))
    return out


def _report_leftovers(bundle: Bundle) -> None:
    """Says what an earlier export into the same folder has left behind that no longer fits."""
    unused_bytes = sum(path.stat().st_size for path in unlisted_stage_files(bundle))
    if unused_bytes:
        log.info(
            "%s of an earlier export stay, for processes that have it open; `halovae prune %s` removes them",
            format_bytes(unused_bytes),
            bundle.quoted,
        )
    try:
        outdated = [build for build in read_builds(bundle) if not build.fits(bundle.manifest)]
    except BundleError as error:  # the export itself is whole
        log.warning("%s", error)
        return
    for build in outdated:
        log.warning("engines that were built for an earlier export do not fit this one; run %s", build.command(bundle))


def _as_list(names: object) -> object:
    """Returns one name, or any iterable of them, as a list. Anything else is left for the check to refuse."""
    if isinstance(names, str):
        return [names]
    return list(names) if isinstance(names, Iterable) else names
